import os
import subprocess
import sys

from tests.support.serving import serving


def pull(*words, env):
    command = [sys.executable, "-m", "cpuinfer", "pull", *map(str, words)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_a_start_after_a_pull_compiles_and_tries_nothing(tiny_model, tmp_path):
    def kept():
        return {path: path.read_bytes() for path in tmp_path.glob("cpuinfer/kernels/*/*")}

    env, words = {"XDG_CACHE_HOME": str(tmp_path)}, (tiny_model, "--dtype", "int8")
    result = pull(*words, env=env)
    assert result.returncode == 0 and "ready to start offline" in result.stderr, result.stderr
    pulled = kept()
    assert {".kernel", ".passed"} <= {path.suffix for path in pulled}
    with serving(*words, env=env) as server:
        body = {"prompt": "a", "logprobs": 2, "response_format": {"type": "json_object"}}
        assert server.http.post("/v1/completions", json=body).status_code == 200
    assert kept() == pulled


def test_a_pull_that_could_keep_no_kernel_is_refused(tiny_model, tmp_path):
    (tmp_path / "file").touch()
    result = pull(tiny_model, env={"XDG_CACHE_HOME": str(tmp_path / "file")})
    assert result.returncode == 1 and "XDG_CACHE_HOME moves it" in result.stderr
