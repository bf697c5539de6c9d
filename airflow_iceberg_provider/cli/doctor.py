"""``airflow-iceberg doctor``. It only reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING

from airflow_iceberg_provider.cli import findings
from airflow_iceberg_provider.cli.findings import OK, PROBLEM, WARNING, Finding, command, grant
from airflow_iceberg_provider.cli.output import Output, styled
from airflow_iceberg_provider.cloud.buckets import Bucket
from airflow_iceberg_provider.cloud.connections import service_account
from airflow_iceberg_provider.managed.prefixes import METADATA_FILES, why_taken
from airflow_iceberg_provider.model.errors import AccessDenied, NotFound
from airflow_iceberg_provider.model.ids import ConnectionId, DatasetId, TableId
from airflow_iceberg_provider.model.tables import EXTERNAL, MANAGED

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud
    from airflow_iceberg_provider.model.uris import GcsUri

_READ = ("storage.objects.get", "storage.objects.list")
_MANAGED_ROLES = ("roles/storage.objectUser", "roles/storage.legacyBucketReader")
_READER_ROLE = "roles/storage.objectViewer"
_DEFAULT_CONNECTION = "__default_cloudresource_connection__"
_STYLES = {OK: "green", WARNING: "yellow", PROBLEM: "bold red"}


@dataclass
class Examination:
    """Checks one set-up. Each check uses what those before it have learnt."""

    cloud: Cloud
    target: DatasetId | TableId
    # None for DEFAULT.
    connection: ConnectionId | None
    folder: GcsUri
    # Whether BigQuery is to write the folder, or only to read it.
    managed: bool

    findings: list[Finding] = field(default_factory=list)
    account: str | None = None
    _location: str | None = None

    def run(self) -> None:
        self._bucket = Bucket(self.cloud, self.folder.bucket)
        self._dataset = self.target.dataset_id if isinstance(self.target, TableId) else self.target
        self._check("dataset", self._check_dataset, PROBLEM, self._grant_in_project("roles/bigquery.dataEditor"))
        mend = self._grant_in_project("roles/bigquery.connectionAdmin")
        self._check("connection", self._check_connection, PROBLEM, mend)
        try:
            # An operator never reads a bucket's settings, so a caller may rightly lack the permission to.
            mend = grant(self._bucket.name, self._caller, "roles/storage.legacyBucketReader")
            self._check("bucket", self._check_bucket, WARNING, mend)
            mend = grant(self._bucket.name, self._caller, _READER_ROLE)
            self._check("your access", self._check_access, PROBLEM, mend)
        except NotFound:
            mend = findings.make_bucket(self._bucket.name, self._wanted_location, self._dataset.project)
            self.findings.append(Finding("bucket", PROBLEM, f"Bucket {self._bucket.name} does not exist.", (mend,)))
            return
        if self.findings[-1].level == OK:
            self._check("prefix", self._check_prefix, WARNING)
        if self.account:
            self._check("connection's access", self._check_grants, WARNING)

    @property
    def grants(self) -> dict[str, str]:
        """The command for each role that the connection's service account needs."""
        member = f"serviceAccount:{self.account or 'CONNECTION_SERVICE_ACCOUNT'}"
        roles = _MANAGED_ROLES if self.managed else (_READER_ROLE,)
        return {role: grant(self.folder.bucket, member, role) for role in roles}

    @property
    def _caller(self) -> str:
        email = getattr(self.cloud.credentials, "service_account_email", "")
        return f"serviceAccount:{email}" if "@" in email else "user:YOUR_EMAIL"

    @property
    def _wanted_location(self) -> str:
        return self._location or (self.connection.location if self.connection else "US")

    def _grant_in_project(self, role: str) -> str:
        binding = (f"--member={self._caller}", f"--role={role}")
        return command("gcloud", "projects", "add-iam-policy-binding", self._dataset.project, *binding)

    def _check(self, name: str, check: Callable[[], Iterator[Finding]], if_denied: str, *mend: str) -> None:
        try:
            self.findings.extend(check())
        except AccessDenied as denial:
            self.findings.append(Finding(name, if_denied, str(denial), mend))

    def _check_dataset(self) -> Iterator[Finding]:
        dataset = self._dataset
        try:
            self._location = self.cloud.bigquery.dataset_location(dataset)
        except NotFound:
            mend = (
                "bq",
                f"--location={self._wanted_location}",
                "mk",
                "--dataset",
                f"{dataset.project}:{dataset.dataset}",
            )
            yield Finding("dataset", PROBLEM, f"{dataset} does not exist.", (command(*mend),))
        else:
            yield Finding("dataset", OK, f"{dataset} is in {self._location}.")

    def _check_connection(self) -> Iterator[Finding]:
        location = self._wanted_location.lower()
        connection = self.connection or ConnectionId(self._dataset.project, location, _DEFAULT_CONNECTION)
        mend = (findings.make_connection(replace(connection, location=location)),)
        if connection.location != location:
            detail = f"{connection} is not in the dataset's location. Use {location}.{connection.name}."
            yield Finding("connection", PROBLEM, detail, mend)
            return
        try:
            self.account = service_account(self.cloud, connection)
        except NotFound:
            if self.connection:
                yield Finding("connection", PROBLEM, f"{connection} does not exist.", mend)
            else:
                detail = (
                    "Unless the project names a default, BigQuery makes one on first use, which takes admin rights."
                )
                yield Finding("connection", WARNING, detail)
            return
        if self.account:
            yield Finding("connection", OK, f"{connection} acts as {self.account}.")
        else:
            mend = (findings.make_connection(replace(connection, name=f"{connection.name}-storage")),)
            yield Finding("connection", PROBLEM, f"{connection} is not a Cloud resource connection.", mend)

    def _check_bucket(self) -> Iterator[Finding]:
        settings = self._bucket.settings()
        another = findings.make_bucket("NEW_BUCKET", self._wanted_location, self._dataset.project)
        yield findings.placement(self._bucket.name, settings, self._wanted_location, another)
        if self.managed:
            unsupported = list(findings.unsupported_settings(settings, self.folder, another))
            yield from unsupported or [Finding("bucket settings", OK, "They suit managed tables.")]

    def _check_access(self) -> Iterator[Finding]:
        if missing := self._bucket.missing_permissions(_READ):
            raise AccessDenied(f"You lack {' and '.join(missing)} on {self._bucket.name}, which the operators need.")
        yield Finding("your access", OK, f"You can list and read {self._bucket.name}.")

    def _check_prefix(self) -> Iterator[Finding]:
        folder, name = self.folder, self.target if isinstance(self.target, TableId) else None
        table = name and self.cloud.bigquery.find_table(name)
        kind = MANAGED if self.managed else EXTERNAL
        if table and table.kind != kind:
            yield Finding("table", PROBLEM, f"{name} is {table.kind}, not {kind}. Choose another name.")
        elif table and self.managed:
            level = OK if table.storage_uri == folder else PROBLEM
            yield Finding("prefix", level, f"{name} exists already, and is stored at {table.storage_uri}.")
        elif not self.managed:
            if next(self.cloud.storage.objects(folder, glob=METADATA_FILES, page_size=1), None):
                yield Finding("prefix", OK, f"{folder} holds Iceberg metadata.")
            else:
                yield Finding("prefix", WARNING, f"{folder} holds no Iceberg metadata yet. Check the path.")
        elif reason := why_taken(self.cloud.storage, folder, name):
            advice = "BigQuery deletes files that its table does not track: choose an empty folder outside any table's."
            yield Finding("prefix", PROBLEM, f"{folder} is taken: {reason}. {advice}")
        else:
            yield Finding("prefix", OK, f"{folder} is empty, and outside any other table.")

    def _check_grants(self) -> Iterator[Finding]:
        held = self._bucket.roles_of(f"serviceAccount:{self.account}")
        if held & {"roles/storage.objectUser", "roles/storage.objectAdmin"}:
            held |= {"roles/storage.objectUser", _READER_ROLE}
        missing = [] if "roles/storage.admin" in held else [role for role in self.grants if role not in held]
        if missing:
            detail = f"The bucket's policy does not give it {' or '.join(missing)}. Its project's policy may."
            yield Finding("connection's access", WARNING, detail)
        else:
            yield Finding("connection's access", OK, "It has the roles that it needs.")


def report(examination: Examination, output: Output) -> bool:
    """Print the findings, and give whether none is a problem."""
    found = examination.findings
    output.table(("Check", "Result", "Detail"), ((f.check, styled(f.level, _STYLES[f.level]), f.detail) for f in found))
    for finding in found:
        if finding.commands:
            output.line()
            output.line(f"# {finding.detail}".replace("\n", " "), style="dim")
            for mend in finding.commands:
                output.line(mend)
    output.line()
    output.line("# The grants that the connection's service account needs.", style="dim")
    for line in examination.grants.values():
        output.line(line)
    healthy = all(finding.level != PROBLEM for finding in found)
    grants = {"service_account": examination.account, "grants": list(examination.grants.values())}
    output.document({"ok": healthy, "findings": [asdict(finding) for finding in found], **grants})
    return healthy
