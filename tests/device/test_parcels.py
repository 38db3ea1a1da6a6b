import pytest

from deployment import Deployment, in_process, write_rows
from edgefl import Device, EdgeflError, Gateway
from edgefl.wire.parcels import seal_upload


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A one-shot job whose devices "a" and "b" have taken it from a parcel."""
    with Deployment(tmp_path_factory.mktemp("parcels"), "mqtt://127.0.0.1:1") as fleet:
        fleet.init("method=one-shot", "one_shot.gate=centroids")
        for name in "ab":
            (token := fleet.folder / "token").write_text(fleet.invite(name))
            in_process("gateway", "pack", fleet.gateway, name, fleet.folder / f"{name}.job")
            Device(fleet.device(name)).unpack(fleet.folder / f"{name}.job", token_file=token)
            Device(fleet.device(name)).allow("model")
        yield fleet


def test_parcel_replaces_only_one_between_the_same_two(fleet):
    upload, a, b = fleet.folder / "upload", Device(fleet.device("a")), Device(fleet.device("b"))
    a.pack(upload), a.pack(upload)
    packed = upload.read_bytes()
    with pytest.raises(EdgeflError, match="another parcel, from a to the gateway"):
        b.pack(upload)
    with pytest.raises(EdgeflError, match="another parcel"):
        Gateway(fleet.gateway).pack("a", upload)
    with pytest.raises(EdgeflError, match="from the gateway to b"):
        Gateway(fleet.gateway).pack("a", fleet.folder / "b.job")
    assert upload.read_bytes() == packed


def test_no_upload_is_packed_without_its_grant_not_even_an_earlier_one(fleet):
    device, data, parcel = Device(fleet.device("b")), fleet.sample, fleet.folder / "withheld"
    device.pack(fleet.folder / "earlier", data=data, threads=1)
    device.allow("model", revoke=True)
    for options in ({"data": data}, {}):
        with pytest.raises(EdgeflError, match=f"edgefl device allow {device.folder} model"):
            device.pack(parcel, **options)
    assert not parcel.exists()
    device.allow("model")
    assert device.pack(parcel)


def test_other_data_trains_anew_and_the_same_data_does_not(fleet, monkeypatch):
    device, data, parcel = Device(fleet.device("a")), fleet.folder / "data.csv", fleet.folder / "up"
    uploads = []
    monkeypatch.setattr("edgefl_device.parcels.seal_upload", _noting(uploads))
    for count in (60, 90):
        device.pack(parcel, data=write_rows(data, count, seed=count), threads=1)
    monkeypatch.delattr("edgefl_device.parcels._train")
    device.pack(parcel, data=data, threads=1)
    device.pack(parcel)
    assert [update.rows for update in uploads] == [60, 90, 90, 90]


def _noting(uploads):
    def seal(upload, *keys):
        uploads.append(upload.update)
        return seal_upload(upload, *keys)

    return seal
