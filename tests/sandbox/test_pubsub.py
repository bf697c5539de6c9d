import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import pubsub_v1, storage

from tests.support.discovery import check_reply

pytestmark = pytest.mark.filterwarnings("ignore:The return_immediately flag")


@pytest.fixture
def subscriber(sandbox):
    with pubsub_v1.SubscriberClient() as client:
        yield client


def pull(subscriber, subscription, wait=False):
    request = {"subscription": subscription, "max_messages": 10, "return_immediately": not wait}
    return list(subscriber.pull(request, retry=None, timeout=30).received_messages)


def test_a_message_is_redelivered_until_acknowledged(sandbox, subscriber):
    topic, name = "projects/local/topics/news", "projects/local/subscriptions/reader"
    publisher = pubsub_v1.PublisherClient()
    publisher.create_topic(name=topic)
    subscriber.create_subscription(name=name, topic=topic)
    message_id = publisher.publish(topic, b"hello", colour="red").result(30)

    [first] = pull(subscriber, name)
    assert (first.message.message_id, first.message.data) == (message_id, b"hello")
    assert dict(first.message.attributes) == {"colour": "red"}
    assert pull(subscriber, name) == []

    subscriber.modify_ack_deadline(subscription=name, ack_ids=[first.ack_id], ack_deadline_seconds=0)
    [second] = pull(subscriber, name)
    subscriber.modify_ack_deadline(subscription=name, ack_ids=[second.ack_id], ack_deadline_seconds=1)
    [third] = pull(subscriber, name, wait=True)
    assert third.message.message_id == message_id

    subscriber.acknowledge(subscription=name, ack_ids=[third.ack_id])
    assert sandbox.unacknowledged(name) == 0


def test_a_pull_waits_for_a_message(sandbox, subscriber):
    name = sandbox.create_subscription("reader")
    arrived = threading.Event()
    sandbox.inject("subscriptions.pull", call=arrived.set)

    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pull, subscriber, name, wait=True)
        assert arrived.wait(30)
        sandbox.publish(name, {"n": "1"})

    assert [dict(item.message.attributes) for item in received.result()] == [{"n": "1"}]


def test_a_pull_with_nothing_to_deliver_runs_into_its_deadline(sandbox, subscriber):
    with pytest.raises(exceptions.DeadlineExceeded):
        subscriber.pull(subscription=sandbox.create_subscription("reader"), max_messages=1, retry=None, timeout=0.2)


def test_a_bucket_reports_changes_under_the_prefix(sandbox, subscriber):
    name = sandbox.create_subscription("changes", bucket="lake", prefix="t/")
    blob = storage.Client("local", AnonymousCredentials()).bucket("lake").blob("t/a")
    blob.upload_from_string("1", content_type="text/csv")
    sandbox.put("gs://lake/other", b"")
    sandbox.put("gs://lake/t/a", b"22")

    created, replaced, deleted = (item.message for item in pull(subscriber, name))

    assert dict(created.attributes) | {"eventTime": ""} == {
        "notificationConfig": "projects/_/buckets/lake/notificationConfigs/1",
        "eventType": "OBJECT_FINALIZE",
        "payloadFormat": "JSON_API_V1",
        "bucketId": "lake",
        "objectId": "t/a",
        "objectGeneration": str(blob.generation),
        "eventTime": "",
    }
    assert json.loads(created.data)["contentType"] == "text/csv"
    assert replaced.attributes["overwroteGeneration"] == str(blob.generation)
    assert deleted.attributes["eventType"] == "OBJECT_DELETE"
    assert deleted.attributes["overwrittenByGeneration"] == replaced.attributes["objectGeneration"]


def test_notifications_are_configured_through_the_client(sandbox, subscriber):
    # The client cannot read back a topic in a project with a name as short as `local`.
    topic, name = "projects/my-project/topics/changes", "projects/local/subscriptions/changes"
    pubsub_v1.PublisherClient().create_topic(name=topic)
    subscriber.create_subscription(name=name, topic=topic)
    bucket = storage.Client("local", AnonymousCredentials()).bucket("lake")
    bucket.notification("changes", "my-project", event_types=["OBJECT_DELETE"]).create()
    sandbox.delete(sandbox.put("gs://lake/a", b""))

    [item] = pull(subscriber, name)
    assert (item.message.attributes["eventType"], item.message.data) == ("OBJECT_DELETE", b"")

    [config] = bucket.list_notifications()
    config.delete()
    assert list(bucket.list_notifications()) == []
    for entry in sandbox.requests:
        check_reply(entry)


def test_a_bucket_allows_ten_configurations_for_an_event(sandbox):
    for number in range(10):
        sandbox.create_subscription(f"reader{number}", bucket="lake")

    with pytest.raises(exceptions.BadRequest, match="maximum is 10"):
        storage.Client("local", AnonymousCredentials()).bucket("lake").notification("reader0").create()


def test_refusals_and_injected_faults_arrive_as_grpc_errors(sandbox, subscriber):
    name = sandbox.create_subscription("reader")
    sandbox.inject("subscriptions.pull", 403)

    with pytest.raises(exceptions.PermissionDenied):
        pull(subscriber, name)
    with pytest.raises(exceptions.NotFound, match="absent"):
        pull(subscriber, "projects/local/subscriptions/absent")
    with pytest.raises(exceptions.MethodNotImplemented, match="Seek"):
        subscriber.seek({"subscription": name})
    assert [(entry.operation, entry.status) for entry in sandbox.requests] == [
        ("subscriptions.pull", 403),
        ("subscriptions.pull", 404),
    ]
