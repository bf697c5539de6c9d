"""What every operator and the sensor share: the connection, and how a result or an error reaches Airflow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowFailException, AirflowSkipException, BaseOperator

from airflow_iceberg_provider.model.errors import NothingToDo, PermanentError

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context

    from airflow_iceberg_provider.hooks import BigQueryIcebergHook
    from airflow_iceberg_provider.model.datasets import DatasetResult
    from airflow_iceberg_provider.model.results import Result


class BigQueryIcebergBaseOperator(BaseOperator):
    """Takes the connection arguments of :class:`~airflow_iceberg_provider.hooks.BigQueryIcebergHook`."""

    template_fields: Sequence[str] = ("gcp_conn_id", "impersonation_chain", "project_id", "location")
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
        return value


@contextmanager
def task_outcome() -> Iterator[None]:
    """Fail the task without retries where none can help, and skip it where there is nothing to do."""
    try:
        yield
    except PermanentError as error:
        raise AirflowFailException(str(error)) from error
    except NothingToDo as reason:
        raise AirflowSkipException(str(reason)) from None
