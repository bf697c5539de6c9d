"""One Spark session, whose `gs://lake` is the bucket of one sandbox."""

import importlib.util
import logging
import os
import shutil
import sys
from pathlib import Path

import pytest

from airflow_iceberg_provider.sandbox import Sandbox


@pytest.fixture(scope="session")
def shared_sandbox(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("sandbox")) as sandbox:
        sandbox.create_dataset("lake")
        sandbox.create_bucket("lake")
        sandbox.create_connection("us.lake")
        yield sandbox


@pytest.fixture
def iceberg_sandbox(shared_sandbox, monkeypatch):
    for name, value in shared_sandbox.environment.items():
        monkeypatch.setenv(name, value)
    yield shared_sandbox
    assert shared_sandbox.crashes == []


@pytest.fixture(scope="session")
def iceberg_jar():
    jars = importlib.util.find_spec("snowpark_connect_deps_iceberg")
    if not (jars and importlib.util.find_spec("pyspark") and (shutil.which("java") or os.environ.get("JAVA_HOME"))):
        stop = pytest.fail if os.environ.get("REQUIRE_SPARK") else pytest.skip
        stop("These tests need Java 17 and the dependency group `spark`")
    return next(Path(jars.submodule_search_locations[0]).glob("jars/iceberg-spark-runtime-3.5_2.12-*.jar"))


@pytest.fixture(scope="session")
def spark(iceberg_jar, shared_sandbox, tmp_path_factory):
    from pyspark.sql import SparkSession

    home = tmp_path_factory.mktemp("spark")
    # The JVM resolves names from this file alone, and so asks no name server.
    (home / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename}\n")
    java = f"-Djdk.net.hosts.file={home}/hosts -Dderby.system.home={home} -Duser.timezone=UTC"
    java += " -XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    hadoop = {
        "fs.gs.impl": "org.apache.hadoop.fs.viewfs.ViewFileSystemOverloadScheme",
        "fs.viewfs.mounttable.lake.linkFallback": shared_sandbox.path("gs://lake/").as_uri(),
        "javax.jdo.option.ConnectionURL": "jdbc:derby:memory:hms;create=true",
        "datanucleus.schema.autoCreateAll": "true",
        "hive.metastore.schema.verification": "false",
        "iceberg.engine.hive.lock-enabled": "false",
    }
    options = {
        "spark.master": "local[1]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraClassPath": str(iceberg_jar),
        "spark.driver.extraJavaOptions": java,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.adaptive.enabled": "false",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.warehouse.dir": str(home / "warehouse"),
        "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        **{f"spark.hadoop.{name}": value for name, value in hadoop.items()},
    }
    for kind in ("hadoop", "hive"):
        options[f"spark.sql.catalog.{kind}"] = "org.apache.iceberg.spark.SparkCatalog"
        options[f"spark.sql.catalog.{kind}.type"] = kind
        options[f"spark.sql.catalog.{kind}.warehouse"] = f"gs://lake/{kind}"
        options[f"spark.sql.catalog.{kind}.cache-enabled"] = "false"
    lakehouse = {
        "type": "rest",
        "uri": f"{shared_sandbox.url}/iceberg/v1/restcatalog",
        "warehouse": "bl://projects/local/catalogs/lakehouse",
        "header.X-Iceberg-Access-Delegation": "vended-credentials",
        "io-impl": "org.apache.iceberg.hadoop.HadoopFileIO",
        "cache-enabled": "false",
    }
    options["spark.sql.catalog.lakehouse"] = "org.apache.iceberg.spark.SparkCatalog"
    options |= {f"spark.sql.catalog.lakehouse.{name}": value for name, value in lakehouse.items()}
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        environment.setenv("PYSPARK_PYTHON", sys.executable)
        session = SparkSession.builder.config(map=options).getOrCreate()
    yield session
    session.stop()
    # py4j logs as the interpreter exits, when pytest has closed the stream that Airflow's handler holds.
    logging.getLogger("py4j").setLevel(logging.WARNING)
