"""Finding the current metadata file with the stock hook."""

import re


def newest_file(hook, folder):
    """The server filters the names, and versions are compared as numbers."""
    bucket, _, prefix = folder.removeprefix("gs://").partition("/")
    names = hook.list(bucket, prefix=f"{prefix}/metadata/", match_glob="**.metadata.json")
    return f"gs://{bucket}/{max(names, key=_version)}"


def _version(name):
    return int(re.search(r"\d+", name.rpartition("/")[2])[0])
