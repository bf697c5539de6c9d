"""Restarts Airflow's components and pauses DAGs while the writes are under way."""

import signal
import time

from tests.chaos.plan import WRITE_DAGS

_RESTARTS = {
    "kill triggerer": ("triggerer", {}),
    "stop triggerer": ("triggerer", {"number": signal.SIGTERM}),
    "kill scheduler and tasks": ("scheduler", {}),
    # Its tasks live on, beside the retries that the next scheduler starts.
    "kill scheduler alone": ("scheduler", {"children": False}),
}


def restart(stage, kind, meanwhile=lambda: None):
    """Returns once the component is back."""
    name, options = _RESTARTS[kind]

    def newest_job():
        return stage.cluster.query("SELECT max(id) FROM job WHERE job_type = %s", f"{name.title()}Job")[0].max

    with stage.restarting:
        before = newest_job()
        stage.say(kind)
        stage.cluster.kill(name, **options)
        stage.count(kind)
        meanwhile()
        stage.cluster.start(name)
        stage.wait(lambda: newest_job() != before)


def pause(stage, dag_id, meanwhile):
    stage.say(f"pause {dag_id}")
    stage.cluster.pause(dag_id)
    stage.count("pause")
    meanwhile()
    stage.cluster.unpause(dag_id)


def upset_writes(stage, writes):
    draw = stage.random("upsets")
    kinds = draw.sample(stage.size.upsets, len(stage.size.upsets))
    # The long job that comes with this one would otherwise draw the run out.
    kinds.sort(key=lambda kind: kind != "kill scheduler alone")
    for position, kind in enumerate(kinds):
        due = (position + 1) / (len(kinds) + 2)
        stage.wait(lambda due=due: writes.progress >= due)
        if stage.over:
            return
        if kind == "pause":
            pause(stage, draw.choice(WRITE_DAGS), lambda: time.sleep(3))
            continue
        # A restart proves most when it meets a job that has some time to go.
        if kind == "kill scheduler alone":
            writes.start_long_job()
        else:
            state = "deferred" if "triggerer" in kind else "running"
            stage.wait(lambda state=state: writes.young_jobs(state), 5)
        restart(stage, kind)
