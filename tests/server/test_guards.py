"""One server, started with a command line written for vLLM and with every guard on."""

import ssl
import subprocess

import httpx
import pytest

from tests.support.calling import COMPLETIONS, ENDLESS, post
from tests.support.serving import serving, wait_until

PAGE = "http://localhost:3000"
KEY = {"Authorization": "Bearer s3cret"}


@pytest.fixture(scope="module")
def guarded(long_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*words.split(), *names, "-keyout", key, "-out", certificate], check=True)
    flags = [
        *("--ssl-keyfile", key, "--ssl-certfile", certificate),
        *("--ssl-ca-certs", certificate, "--ssl-cert-reqs", 2),
        *("--allowed-origins", f'["{PAGE}/"]', "--max-body-bytes", 1000),
        *("--max_num_seqs", 2, "--max-queued-seqs", 2, "--tensor-parallel-size", 1),
        *("--trust-remote-code", "--disable-log-requests", "--max-num-batched-token=65536"),
        *("--gpu-memory-utilization", 0.9, "--enforce-eager", "--worker-use-ray", "--seed", 0),
    ]
    with serving(long_model, *flags, env={"VLLM_API_KEY": "s3cret"}) as server:
        trust = ssl.create_default_context(cafile=certificate)
        trust.load_cert_chain(certificate, key)
        with httpx.Client(
            base_url=server.url, verify=trust, headers=KEY, timeout=60
        ) as server.http:
            yield server


def test_https_serves_a_client_with_the_key(guarded):
    assert guarded.url.startswith("https://")
    assert post(guarded, COMPLETIONS, prompt="Hi")["choices"]
    assert "s3cret" not in guarded.log()


def test_a_client_without_a_certificate_is_turned_away(guarded):
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{guarded.url}/health", verify=False, trust_env=False)


def test_each_flag_that_means_nothing_here_gets_one_notice(guarded):
    for flag in ("--gpu-memory-utilization", "--enforce-eager", "--worker-use-ray"):
        assert guarded.log().count(f"{flag} is ignored") == 1


@pytest.mark.parametrize("header", [b"", b"Bearer s3cre", b"Basic s3cret", b"Bearer \xff"])
def test_every_route_but_health_and_the_page_needs_the_key(guarded, header):
    spec = guarded.http.get("/openapi.json").json()
    routes = [(method, path) for path, methods in spec["paths"].items() for method in methods]
    assert len(routes) > 10
    public = ("/health", "/", "/page/main.js")
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/unknown")]:
        path = path.replace("{name}.js", "main.js")
        response = guarded.http.request(method, path, headers={"Authorization": header})
        assert response.status_code == (200 if path in public else 401), path


def test_only_a_listed_origin_is_served(guarded):
    preflight = {"Origin": PAGE, "Access-Control-Request-Method": "POST", "Authorization": ""}
    preflight["Access-Control-Request-Headers"] = "authorization"
    response = guarded.http.options(COMPLETIONS, headers=preflight)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, PAGE)
    response = guarded.http.post(COMPLETIONS, json={"prompt": "Hi"}, headers={"Origin": PAGE})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, PAGE)
    assert guarded.http.get("/v1/models", headers={"Origin": PAGE + "1"}).status_code == 403


@pytest.mark.parametrize("frame", [bytes, lambda data: iter([data[:600], data[600:]])])
def test_a_body_past_the_limit_gets_413(guarded, frame):
    data = b'{"prompt": "Hi"}'.ljust(1000)
    assert guarded.http.post(COMPLETIONS, content=frame(data)).status_code == 200
    response = guarded.http.post(COMPLETIONS, content=frame(data + b" "))
    assert (response.status_code, response.json()["error"]["code"]) == (413, 413)


def test_a_full_queue_gets_429_until_there_is_room(guarded):
    def ask():
        return guarded.http.post(COMPLETIONS, json={"prompt": "Hi"})

    with guarded.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}):
        response = ask()
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert guarded.http.get("/health").status_code == 200
    wait_until(lambda: ask().status_code == 200)
