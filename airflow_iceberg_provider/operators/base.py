"""What every operator and the sensor share: the connection, and how a result or an error reaches Airflow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowFailException, AirflowSkipException, BaseOperator

from airflow_iceberg_provider import compat
from airflow_iceberg_provider.links import XCOM_KEY, BigQueryIcebergMetadataLink, BigQueryIcebergTableLink, console_urls
from airflow_iceberg_provider.model.errors import NothingToDo, PermanentError

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context

    from airflow_iceberg_provider.hooks import BigQueryIcebergHook
    from airflow_iceberg_provider.model.datasets import DatasetResult
    from airflow_iceberg_provider.model.jobs import JobRef
    from airflow_iceberg_provider.model.results import Result


class BigQueryIcebergBaseOperator(BaseOperator):
    """Takes the connection arguments of :class:`~airflow_iceberg_provider.hooks.BigQueryIcebergHook`."""

    template_fields: Sequence[str] = ("gcp_conn_id", "impersonation_chain", "project_id", "location")
    operator_extra_links: Sequence[Any] = (BigQueryIcebergTableLink(), BigQueryIcebergMetadataLink())
    ui_color = "#d6ecf7"

    def __init__(
        self,
        *,
        gcp_conn_id: str = "google_cloud_default",
        impersonation_chain: str | Sequence[str] | None = None,
        project_id: str | None = None,
        location: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.gcp_conn_id = gcp_conn_id
        self.impersonation_chain = impersonation_chain
        self.project_id = project_id
        self.location = location
        self.console_urls: dict[str, str] | None = None
        self._results: Sequence[Result] = ()

    def build_hook(self) -> BigQueryIcebergHook:
        from airflow_iceberg_provider.hooks import BigQueryIcebergHook

        return BigQueryIcebergHook(self.gcp_conn_id, self.impersonation_chain, self.project_id, self.location)

    def report(self, context: Context, result: Result | DatasetResult) -> dict[str, Any]:
        """Tell the declared outlets what the task did, and give its return value."""
        self._results = result.results
        value = result.to_json()
        extra = {key: value[key] for key in ("table", "metadata_uri", "snapshot_id", "tables") if value.get(key)}
        for outlet in self.outlets:
            if hasattr(outlet, "uri"):
                context["outlet_events"][outlet].extra.update(extra)
        job = result.results[0].job if value["job_id"] else None
        self.link(context, job.ref if job else None, value["table"], value["metadata_uri"])
        return value

    def link(self, context: Context, job: JobRef | None, table: str | None = None, uri: str | None = None) -> None:
        self.console_urls = console_urls(job, table, uri)
        if self.console_urls and compat.LINKS_NEED_XCOM:
            context["ti"].xcom_push(XCOM_KEY, self.console_urls)

    def get_openlineage_facets_on_complete(self, task_instance: object) -> Any:
        from airflow_iceberg_provider.lineage import describe

        return describe(self.build_hook(), self._results)


@contextmanager
def task_outcome() -> Iterator[None]:
    """Fail the task without retries where none can help, and skip it where there is nothing to do."""
    try:
        yield
    except PermanentError as error:
        raise AirflowFailException(str(error)) from error
    except NothingToDo as reason:
        raise AirflowSkipException(str(reason)) from None
