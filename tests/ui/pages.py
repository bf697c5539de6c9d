"""What Airflow's pages must show. The links lead to Google Cloud, so they are read and never opened."""

from urllib.parse import quote

from playwright.sync_api import expect

DAG = "bigquery_writes"
CONSOLE = "https://console.cloud.google.com"


def open_task(page, runs, task_id, tab):
    page.goto(f"/dags/{DAG}/runs/{quote(runs[DAG])}/tasks/{task_id}/{tab}")


def every_example_is_green(page, api, runs):
    for dag_id, run_id in runs.items():
        page.goto(f"/dags/{dag_id}/runs/{quote(run_id)}")
        expect(page.get_by_test_id("header-card").get_by_test_id("state-badge")).to_have_text("Success")
        states = page.get_by_test_id("table-cell-state")
        expect(states).to_have_text(["Success"] * api.get(f"dags/{dag_id}/tasks")["total_entries"])


def links_name_the_job_the_table_and_the_file(page, api, runs):
    result = api.xcom(DAG, runs[DAG], "export")
    file = result["metadata_uri"].removeprefix("gs://")
    open_task(page, runs, "export", "details")
    for name, url in {
        "BigQuery job": f"{CONSOLE}/bigquery?project=local&j=bq:US:{result['job_id']}&page=queryresults",
        "BigQuery table": f"{CONSOLE}/bigquery?p=local&d=lake&t=sales&page=table",
        "Iceberg metadata": f"{CONSOLE}/storage/browser/_details/{file}",
    }.items():
        expect(page.get_by_role("link", name=name)).to_have_attribute("href", url)


def rendered_sql_shows(page, api, runs):
    # Airflow 3 ignores `template_fields_renderers` and guesses the language, so the colours are not checked.
    open_task(page, runs, "correct", "rendered_templates")
    expect(page.locator("code").first).to_contain_text("UPDATE lake.sales SET amount = @amount WHERE id = 2;")


def the_asset_event_shows_its_snapshot(page, api, runs):
    snapshot_id = api.xcom(DAG, runs[DAG], "export_again")["snapshot_id"]
    open_task(page, runs, "refresh", "asset_events")
    # Airflow folds an event's JSON once it has loaded.
    page.locator(".codicon-folding-collapsed").first.click()
    expect(page.get_by_test_id("card-list")).to_contain_text(f'"snapshot_id": "{snapshot_id}"')


CHECKS = (
    every_example_is_green,
    links_name_the_job_the_table_and_the_file,
    rendered_sql_shows,
    the_asset_event_shows_its_snapshot,
)


def take_screenshot(page, runs, path):
    page.set_viewport_size({"width": 1360, "height": 560})
    open_task(page, runs, "export", "details")
    expect(page.get_by_role("link", name="Iceberg metadata")).to_be_visible()
    expect(page.get_by_test_id(f"grid-{runs[DAG]}-refresh")).to_be_visible()
    page.screenshot(path=path, animations="disabled")
    assert path.stat().st_size < 300_000
