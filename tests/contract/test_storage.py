"""What listing, reading and purging rely on."""

from airflow_iceberg_provider.model.uris import GcsUri


def names(site, **options):
    return [file.uri.basename for file in site.cloud.storage.objects(GcsUri.parse(site.folder, "").folder, **options)]


def test_a_listing_is_in_name_order_between_its_offsets_across_pages(site):
    for name in ("v9", "v10", "v11", "v2"):
        site.blob(name).upload_from_string("x")
    assert names(site, start=f"{site.name}/v10", end=f"{site.name}/v9", page_size=1) == ["v10", "v11", "v2"]


def test_a_glob_works_with_and_without_a_delimiter(site):
    for name in ("a.metadata.json", "a.avro", "inner/b.metadata.json.gz"):
        site.blob(name).upload_from_string("x")
    assert names(site, glob="**.metadata.json*") == ["a.metadata.json", "b.metadata.json.gz"]
    assert names(site, glob="**.metadata.json*", shallow=True) == ["a.metadata.json"]


def test_a_generation_stands_for_one_write_of_a_name(site):
    storage, uri = site.cloud.storage, GcsUri.parse(f"{site.folder}/file", "")
    site.blob("file").upload_from_string("first")
    old = storage.find(uri)
    site.blob("file").upload_from_string("second")
    storage.delete(old)
    assert storage.read(uri, old.generation) is None
    assert storage.read(uri, storage.find(uri).generation, start=1, end=4) == b"eco"
