"""A stored response is given up for lost only when the store says that this object is gone."""

import pytest

from tests.idempotency.shop import code, create, replayed
from tests.support.services import S3

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("url", ["sqlite"], indirect=True)]

OUTAGE, LOST = (503, "DEPENDENCY_UNAVAILABLE"), (409, "IDEMPOTENT_RESULT_UNAVAILABLE")


def create_large(session):
    return create(session) | {"padding": "x" * 10_000}


@pytest.fixture(scope="module")
def s3():
    with S3() as server:
        yield server


async def test_a_missing_bucket_is_an_outage_and_a_missing_object_is_final(
    open_shop, s3, monkeypatch
):
    import boto3

    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    shop = await open_shop(object_store=s3.url)
    shop.route(create_large)
    await shop.post()
    assert replayed(await shop.post())
    client = boto3.client("s3", endpoint_url=s3.endpoint)
    (name,) = s3.objects()
    client.delete_object(Bucket=s3.bucket, Key=name)
    client.delete_bucket(Bucket=s3.bucket)
    assert code(await shop.post()) == OUTAGE
    client.create_bucket(Bucket=s3.bucket)
    assert code(await shop.post()) == LOST
    assert shop.runs == 1


async def test_so_it_is_with_a_folder(open_shop, tmp_path):
    folder = tmp_path / "objects"
    shop = await open_shop(object_store=f"file://{folder}")
    shop.route(create_large)
    await shop.post()
    away = folder.rename(tmp_path / "away")
    assert code(await shop.post()) == OUTAGE
    away.rename(folder)
    assert replayed(await shop.post())
    for file in [path for path in folder.rglob("*") if path.is_file()]:
        file.unlink()
    assert code(await shop.post()) == LOST
    assert shop.runs == 1
