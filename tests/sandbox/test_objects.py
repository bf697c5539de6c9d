import io
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow.fs import FileSelector, FileType, GcsFileSystem

from tests.support.discovery import check_reply


@pytest.fixture
def client(sandbox):
    yield storage.Client("local", AnonymousCredentials())
    for entry in sandbox.requests:
        check_reply(entry)


@pytest.fixture
def bucket(client):
    return client.bucket("lake")


def put_all(sandbox, *names):
    for name in names:
        sandbox.put(f"gs://lake/{name}", b"x")


def listed(bucket, **options):
    blobs = bucket.list_blobs(**options)
    return [blob.name for blob in blobs], sorted(blobs.prefixes)


@pytest.mark.parametrize("name", ["a.txt", "deep/er/a b+c%2F#?&é.json", "folder/"])
@pytest.mark.parametrize("content", [b"", b"\r\n--\r\n\r\n\x00\xff\r\n"])
def test_an_upload_comes_back_unchanged(sandbox, bucket, name, content):
    bucket.blob(name).upload_from_string(content, content_type="text/x-test", checksum="crc32c")

    assert bucket.blob(name).download_as_bytes(checksum="md5") == content == sandbox.read(f"gs://lake/{name}")
    [blob] = bucket.list_blobs()
    assert (blob.name, blob.size, blob.content_type) == (name, len(content), "text/x-test")
    assert blob.download_as_bytes(checksum="crc32c") == content


def test_a_resumable_upload_appears_only_when_whole(sandbox, bucket):
    chunk = 256 * 1024
    with bucket.blob("big").open("wb", chunk_size=chunk) as stream:
        stream.write(b"a" * (2 * chunk + 1))
        assert sandbox.list("gs://lake/") == []

    assert sandbox.read("gs://lake/big") == b"a" * (2 * chunk + 1)
    assert [entry.status for entry in sandbox.requests if entry.method == "PUT"] == [308, 308, 200]


def test_a_media_upload_takes_its_name_from_the_query(sandbox):
    reply = requests.post(f"{sandbox.url}/upload/storage/v1/b/lake/o?uploadType=media&name=a/b", data=b"abc")

    assert reply.json()["size"] == "3"
    assert sandbox.read("gs://lake/a/b") == b"abc"


def test_an_upload_with_the_wrong_checksum_is_refused(sandbox, bucket):
    blob = bucket.blob("a")
    blob.md5_hash = "AAAAAAAAAAAAAAAAAAAAAA=="

    with pytest.raises(exceptions.BadRequest, match="md5Hash"):
        blob.upload_from_file(io.BytesIO(b"abc"), size=3, checksum=None)
    assert sandbox.list("gs://lake/") == []


def test_custom_metadata_belongs_to_one_generation(sandbox, bucket):
    blob = bucket.blob("a")
    blob.metadata = {"owner": "me"}
    blob.upload_from_string("1")
    assert bucket.get_blob("a").metadata == {"owner": "me"}

    sandbox.put("gs://lake/a", b"2")
    assert bucket.get_blob("a").metadata is None


@pytest.mark.parametrize(
    ("start", "end", "expected"), [(2, 4, b"234"), (7, None, b"789"), (-2, None, b"89"), (-99, None, b"0123456789")]
)
def test_a_range_gives_those_bytes(sandbox, bucket, start, end, expected):
    sandbox.put("gs://lake/a", b"0123456789")

    assert bucket.blob("a").download_as_bytes(start=start, end=end) == expected


def test_a_range_past_the_end_is_refused(sandbox, bucket):
    sandbox.put("gs://lake/a", b"01")

    with pytest.raises(exceptions.RequestRangeNotSatisfiable):
        bucket.blob("a").download_as_bytes(start=2)


def test_a_replaced_generation_is_gone_and_fails_preconditions(sandbox, bucket):
    sandbox.put("gs://lake/a", b"1")
    old = bucket.get_blob("a").generation
    bucket.blob("a").upload_from_string("2", if_generation_match=old)

    with pytest.raises(exceptions.NotFound):
        bucket.blob("a", generation=old).download_as_bytes()
    for stale in (0, old):
        with pytest.raises(exceptions.PreconditionFailed):
            bucket.blob("a").upload_from_string("3", if_generation_match=stale)
    with pytest.raises(exceptions.PreconditionFailed):
        bucket.blob("a").delete(if_generation_match=old)
    with pytest.raises(exceptions.NotModified):
        bucket.blob("a").reload(if_generation_not_match=bucket.get_blob("a").generation)
    assert sandbox.read("gs://lake/a") == b"2"


def test_age_sets_the_creation_time(sandbox, bucket):
    sandbox.put("gs://lake/a", b"", age=86400)

    assert timedelta(hours=24) <= datetime.now(UTC) - bucket.get_blob("a").time_created < timedelta(hours=25)


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "a//b"])
def test_a_name_that_is_no_plain_path_is_refused(sandbox, bucket, name):
    with pytest.raises(exceptions.BadRequest, match="does not implement object names"):
        bucket.blob(name).upload_from_string("x")
    assert not list(sandbox.folder.rglob("outside"))


def test_a_listing_agrees_with_filtering_the_sorted_names(sandbox, bucket):
    names = sorted(["a", "a-1", "a.b/c", "a0", "b/", "b/a", "b/b/", "b/b/a", "b/b/b-a", "b/b0", "b0/a/a", "é/a"])
    put_all(sandbox, *names)
    cuts = st.sampled_from(sorted({name[:end] for name in names for end in range(len(name) + 1)}))

    @settings(max_examples=80, suppress_health_check=list(HealthCheck))
    @given(cuts, cuts, cuts, st.sampled_from(["", "/", "-", "b/"]), st.sampled_from([0, 1, 2, 1000]))
    def agrees(prefix, start, end, delimiter, page_size):
        sandbox.page_size = page_size
        items, prefixes = [], []
        for name in names:
            if name.startswith(prefix) and name >= start and (not end or name < end):
                head, found, _ = name[len(prefix) :].partition(delimiter or "\0")
                (prefixes if found else items).append(prefix + head + found)

        pages = list(bucket.list_blobs(prefix=prefix, start_offset=start, end_offset=end, delimiter=delimiter).pages)

        assert [blob.name for page in pages for blob in page] == items
        assert [folder for page in pages for folder in page.prefixes] == sorted(set(prefixes))

    agrees()


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("*.json", ["v1.json"]),
        ("**.json", ["m/n/v3.json", "m/v2.json", "v1.json"]),
        ("**/v[!2].json", ["m/n/v3.json", "v1.json"]),
        ("m/v?.{avro,json}", ["m/v2.avro", "m/v2.json"]),
    ],
)
def test_a_glob_selects_names(sandbox, bucket, glob, expected):
    put_all(sandbox, "v1.json", "m/v2.json", "m/v2.avro", "m/n/v3.json")

    assert listed(bucket, match_glob=glob) == (expected, [])


def test_a_page_holds_at_most_a_thousand_files_written_by_another_engine(sandbox, bucket):
    for number in range(1001):
        sandbox.path(f"gs://lake/{number:04}").touch()
    sandbox.path("gs://lake/.0000.crc").touch()

    pages = bucket.list_blobs(page_size=5000, fields="items(name),nextPageToken").pages

    assert [page.num_items for page in pages] == [1000, 1]


def test_a_page_size_of_zero_gives_empty_pages(sandbox, bucket):
    put_all(sandbox, "a", "b")
    sandbox.page_size = 0

    assert [page.num_items for page in bucket.list_blobs().pages] == [0, 1, 0, 1]


def test_a_mask_without_the_token_ends_the_listing_early(sandbox, bucket):
    put_all(sandbox, "a", "b")
    sandbox.page_size = 1

    assert [(blob.name, blob.size) for blob in bucket.list_blobs(fields="items/name")] == [("a", None)]


def test_each_call_in_a_batch_succeeds_or_fails_alone(sandbox, client, bucket):
    put_all(sandbox, "a", "b/c d", "kept")
    sandbox.inject("objects.delete", match="kept")

    with client.batch(raise_exception=False):
        for name in ("a", "missing", "kept", "b/c d"):
            bucket.delete_blob(name)

    assert [entry.status for entry in sandbox.requests if entry.batched] == [204, 404, 503, 204]
    assert sandbox.list("gs://lake/") == ["gs://lake/kept"]


def test_a_batch_of_over_a_hundred_calls_is_refused(client, bucket):
    with pytest.raises(exceptions.BadRequest, match="not 101"), client.batch():
        bucket.delete_blobs([str(number) for number in range(101)])


def test_bucket_settings_can_be_patched_and_retention_holds(sandbox, client):
    bucket = client.create_bucket("second", location="europe-west1")
    sandbox.put("gs://second/a", b"")
    bucket.versioning_enabled = True
    bucket.retention_period = 3600
    bucket.iam_configuration.uniform_bucket_level_access_enabled = False
    bucket.patch()

    found = client.get_bucket("second")
    assert (found.location, found.versioning_enabled, found.retention_period) == ("EUROPE-WEST1", True, 3600)
    assert not found.iam_configuration.uniform_bucket_level_access_enabled
    with pytest.raises(exceptions.Forbidden, match="retention"):
        found.delete_blob("a")
    found.retention_period = None
    found.patch()
    found.delete_blob("a")
    assert sandbox.list("gs://second/") == []


def test_missing_and_duplicate_buckets_are_errors(client):
    with pytest.raises(exceptions.NotFound, match="bucket does not exist"):
        list(client.list_blobs("absent"))
    with pytest.raises(exceptions.Conflict):
        client.create_bucket("lake")


def test_permissions_and_the_policy_are_reported(sandbox, bucket):
    sandbox.denied_permissions.add("storage.objects.delete")
    policy = bucket.get_iam_policy()
    policy.bindings.append({"role": "roles/storage.objectViewer", "members": {"user:a@example.com"}})
    bucket.set_iam_policy(policy)

    assert bucket.test_iam_permissions(["storage.objects.get", "storage.objects.delete"]) == ["storage.objects.get"]
    assert bucket.get_iam_policy()["roles/storage.objectViewer"] == {"user:a@example.com"}


def test_pyarrow_writes_lists_and_reads(sandbox):
    files = GcsFileSystem(anonymous=True, scheme="http", endpoint_override=sandbox.url.removeprefix("http://"))
    table = pa.table({"id": [1, 2]})

    pq.write_table(table, "lake/data/a.parquet", filesystem=files)

    assert pq.read_table("lake/data/a.parquet", filesystem=files) == table
    assert [info.path for info in files.get_file_info(FileSelector("lake/data"))] == ["lake/data/a.parquet"]
    assert files.get_file_info("lake/absent").type == FileType.NotFound


def test_the_stock_hook_works_through_the_default_connection(sandbox):
    from airflow.providers.google.cloud.hooks.gcs import GCSHook

    hook = GCSHook()
    hook.upload("lake", "in/a.txt", data="hello")

    assert hook.list("lake", prefix="in/") == ["in/a.txt"]
    assert hook.download("lake", "in/a.txt") == b"hello"
    hook.delete("lake", "in/a.txt")
    assert not hook.exists("lake", "in/a.txt")
