"""Keys, owners, and what a service without keys refuses."""

import pytest
from fastapi.testclient import TestClient

from kiln.spec.settings import Settings, SettingsError
from kiln_service.app import create_app
from kiln_service.server import listen
from tests.support.stand_in import accepted, assert_problem, post, stored_blobs, succeed

KEYS = " ann:old-key, ann:new:key= ,bob:bobs-key,\nroot:roots-key,"
PUBLIC = {"/healthz", "/readyz", "/metrics"}


@pytest.fixture
def with_key(store, settings):
    app = create_app(
        store, Settings(data_dir=settings.data_dir, api_keys=KEYS, admins="root", max_queued_jobs=2)
    )
    return lambda key: TestClient(app, headers={"Authorization": f"Bearer {key}"} if key else {})


@pytest.mark.parametrize("key", [None, "wrong", "ann", "ann:old-key"])
def test_every_route_but_the_probes_needs_a_key(with_key, key):
    http = with_key(key)
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            response = http.request(method, path)
            assert response.status_code == (200 if path in PUBLIC else 401), (method, path)
            assert path in PUBLIC or response.headers["www-authenticate"] == "Bearer"


def test_the_pages_need_no_key_and_only_a_download_takes_one_from_a_cookie(with_key, store):
    job = succeed(store, accepted(with_key("old-key")))
    http = with_key(None)
    for path in ("/", "/page/main.js", "/docs", "/docs/assets/swagger-ui.css"):
        response = http.get(path)
        assert response.status_code == 200
        assert "default-src 'none'" in response.headers["content-security-policy"]
    assert_problem(http.get("/page/missing.js"), 404, "not_found")

    def status(route, key, method="GET"):
        return http.request(
            method, f"/jobs/{job['id']}{route}", headers={"Cookie": f"kiln_key={key}"}
        ).status_code

    assert [status("/artifact", key) for key in ("new%3Akey%3D", "bobs-key", "wrong")] == [200, 404, 401]
    assert status("/report", "old-key") == status("", "old-key", "DELETE") == 401


def test_jobs_belong_to_the_owner_whatever_the_key_and_admins_see_all(with_key, store):
    ann, ann_later, bob, root = map(with_key, ("old-key", "new:key=", "bobs-key", "roots-key"))
    job = succeed(store, accepted(ann, headers={"Idempotency-Key": "1"}))
    url = f"/jobs/{job['id']}"
    for route in ("", "/artifact", "/report", "/log", "/events"):
        assert_problem(bob.get(url + route), 404, "job_not_found")
        assert ann_later.get(url + route).status_code == root.get(url + route).status_code == 200
    for response in (bob.post(f"{url}/cancel"), bob.delete(url), post(bob, source_job=job["id"])):
        assert_problem(response, 404, "job_not_found")

    # Cache entries, idempotency keys and the room in the queue are each owner's own.
    assert accepted(ann_later)["cached"]
    assert not accepted(root)["cached"]
    assert not accepted(bob, headers={"Idempotency-Key": "1"})["cached"]
    accepted(bob)
    assert_problem(post(bob), 429, "too_many_jobs")
    accepted(ann, target="aarch64")

    def owners(http):
        return sorted(job["owner"] for job in http.get("/jobs").json()["jobs"])

    assert owners(bob) == ["bob"] * 2
    assert owners(root) == ["ann"] * 3 + ["bob"] * 2 + ["root"]


@pytest.mark.parametrize(
    "values",
    [
        {"api_keys": "s3cret"},
        {"api_keys": "ann:"},
        {"api_keys": " , "},
        {"api_keys": "ann:s3cret,bob:s3cret"},
        {"api_keys": "ann:s3cret", "admins": "s3cret"},
    ],
)
def test_unusable_keys_stop_the_start_and_are_not_printed(values):
    with pytest.raises(SettingsError, match="KILN_API_KEYS") as refusal:
        Settings.load(**values)
    assert "s3cret" not in refusal.value.message


def test_listening_beyond_loopback_takes_keys_or_explicit_consent(monkeypatch):
    class BoundError(Exception):
        pass

    def bind(*_, **__):
        raise BoundError

    monkeypatch.setattr("socket.create_server", bind)  # No test opens a port to the network.
    for host in ("0.0.0.0", "::"):
        with pytest.raises(SettingsError, match="KILN_ALLOW_ANONYMOUS"):
            listen(Settings(host=host))
        for consent in ({"api_keys": "ann:key"}, {"allow_anonymous": True}):
            with pytest.raises(BoundError):
                listen(Settings(host=host, **consent))
    with pytest.raises(BoundError):
        listen(Settings(host="localhost"))


def test_without_keys_other_hosts_and_origins_are_refused(api, store):
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example", "192.0.2.1", "[", ""):
        assert_problem(api.get("/jobs", headers={"Host": host}), 403, "forbidden_host")
    for origin in ("http://other.example", "http://localhost:3000", "null"):
        assert_problem(post(api, headers={"Origin": origin}), 403, "forbidden_origin")
    assert stored_blobs(store) == set()
    for host in ("LOCALHOST:8000", "127.0.0.1", "[::1]:8000"):
        accepted(api, headers={"Host": host, "Origin": f"http://{host}"})


def test_the_operator_can_allow_further_hosts(store, settings):
    shared = Settings(
        data_dir=settings.data_dir, allow_anonymous=True, allowed_hosts="Kiln.example, api:8000"
    )
    http = TestClient(create_app(store, shared))
    hosts = ("kiln.example:443", "api", "192.0.2.1:8000", "other.example")
    assert [http.get("/jobs", headers={"Host": host}).status_code for host in hosts] == [200, 200, 200, 403]
