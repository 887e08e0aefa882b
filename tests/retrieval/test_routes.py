"""One server with a generator, an embedder and a reranker, on three ranks."""

import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from cpuinfer import LLM
from tests.retrieval.tiny_encoders import LIMIT, QUERY, TEXTS
from tests.support.prose import PROSE
from tests.support.serving import serving


@pytest.fixture(scope="module")
def names(encoders):
    return str(encoders("embeddinggemma")[0]), str(encoders("bert-reranker")[0])


@pytest.fixture(scope="module")
def server(tiny_model, names):
    flags = ("--embedding-model", names[0], "--rerank-model", names[1])
    with serving(tiny_model, "--served-model-name", "chat", *flags, ranks=3) as running:
        yield running


@pytest.fixture(scope="module")
def llm(names):
    with LLM(names[0], rerank_model=names[1], quiet=True) as loaded:
        yield loaded


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 7}])
def test_the_sdk_gets_the_bits_of_one_rank_in_python(server, llm, names, options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    reply = client.embeddings.create(model=names[0], input=TEXTS, **options)
    expected = llm.embed(TEXTS, dimensions=options.get("dimensions"))
    assert [own.embedding for own in reply.data] == [own.outputs.embedding for own in expected]
    assert reply.usage.total_tokens == sum(len(own.prompt_token_ids) for own in expected)
    assert (reply.model, reply.system_fingerprint) == (names[0], llm.fingerprint)


def test_ids_give_the_vector_of_their_text(server, llm):
    (expected,) = llm.embed(QUERY)
    for given in (QUERY, expected.prompt_token_ids, [expected.prompt_token_ids]):
        (own,) = post(server, "/v1/embeddings", input=given)["data"]
        assert own == {"object": "embedding", "index": 0, "embedding": expected.outputs.embedding}


def test_a_request_may_vouch_for_ids_without_special_tokens(server, llm):
    (own,) = post(server, "/v1/embeddings", input=[[99, 19]], add_special_tokens=False)["data"]
    assert own["embedding"] == llm.embed([99, 19], add_special_tokens=False)[0].outputs.embedding


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_documents_come_back_best_first(server, llm, path):
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    results = post(server, path, query=QUERY, documents=documents, top_n=3)["results"]
    assert results == [
        {"index": own.index, "relevance_score": own.relevance_score, "document": {"text": text}}
        for own in llm.rerank(QUERY, TEXTS)[:3]
        for text in [TEXTS[own.index]]
    ]
    assert results[0]["relevance_score"] > results[2]["relevance_score"]


def test_scores_are_the_rerankers_or_the_named_embedders_cosines(server, llm, names):
    def scored(**body):
        return [own["score"] for own in post(server, "/v1/score", **body)["data"]]

    pairs = [(QUERY, TEXTS[2]), (TEXTS[3], TEXTS[4])]
    expected = [llm.rerank(*pair)[0].relevance_score for pair in pairs]
    assert scored(text_1=[QUERY, TEXTS[3]], text_2=[TEXTS[2], TEXTS[4]]) == expected
    same, other = scored(model=names[0], queries=QUERY, documents=[QUERY, TEXTS[5]])
    assert same == pytest.approx(1) and other < 0.99


def test_teis_rerank_gives_a_list_with_sigmoids_or_logits(server, llm):
    results = post(server, "/rerank", query=QUERY, texts=TEXTS)
    ranked = llm.rerank(QUERY, TEXTS)
    assert results == [{"index": each.index, "score": each.relevance_score} for each in ranked]
    raw = post(server, "/rerank", query=QUERY, texts=TEXTS, raw_scores=True, return_text=True)
    assert [each["text"] for each in raw] == [each.document for each in ranked]
    sigmoids = [1 / (1 + math.exp(-each["score"])) for each in raw]
    assert sigmoids == pytest.approx([each["score"] for each in results])


def test_teis_embed_gives_a_list_of_vectors(server, llm):
    expected = [each.outputs.embedding for each in llm.embed(TEXTS[:2])]
    assert post(server, "/embed", inputs=TEXTS[:2]) == expected
    (raw,) = post(server, "/embed", inputs=TEXTS[0], normalize=False)
    assert raw != expected[0] and [x / math.hypot(*raw) for x in raw] == pytest.approx(expected[0])


@pytest.mark.parametrize("truncate", [True, "END"])
def test_a_request_may_ask_for_a_cut_to_the_limit(server, llm, truncate):
    vector = llm.embed(PROSE, truncate_prompt_tokens=-1)[0].outputs.embedding
    assert post(server, "/embed", inputs=PROSE, truncate=truncate) == [vector]
    (result,) = post(server, "/v1/embeddings", input=PROSE, truncate=truncate)["data"]
    assert result["embedding"] == vector
    (result,) = post(server, "/rerank", query=QUERY, texts=[PROSE], truncate=truncate)
    (expected,) = llm.rerank(QUERY, PROSE, truncate_prompt_tokens=-1)
    assert result["score"] == expected.relevance_score


@pytest.mark.parametrize("model", [0, 1], ids=["embedder", "reranker"])
def test_max_tokens_per_doc_cuts_documents_and_never_the_query(server, names, model):
    def ranked(query, document, **options):
        body = {"model": names[model], "query": query, "documents": [document], **options}
        reply = post(server, "/v2/rerank", **body)
        return reply["results"][0]["relevance_score"], reply["usage"]["total_tokens"]

    def words(count):
        return " ".join(["the"] * count)

    long = f"{words(LIMIT)} {PROSE * 50}"
    assert ranked(QUERY, long, max_tokens_per_doc=5) == ranked(QUERY, words(5))
    assert ranked(QUERY, words(3), max_tokens_per_doc=5) == ranked(QUERY, words(3))
    assert ranked(QUERY, words(9), max_tokens_per_doc=0) == ranked(QUERY, words(9))
    query = " ".join(["a"] * 200)
    room = LIMIT - ranked(query, "the")[1] + 1 if model else LIMIT - 2
    assert ranked(query, long, max_tokens_per_doc=4096) == ranked(query, words(room))


def test_auto_truncate_cuts_only_what_is_too_long_and_has_its_own_fingerprint(llm, names):
    texts, cut = [QUERY, PROSE], {"truncate_prompt_tokens": -1}
    with LLM(names[0], rerank_model=names[1], auto_truncate=True, quiet=True) as cutting:
        assert cutting.embed(texts) == llm.embed(QUERY) + llm.embed(PROSE, **cut)
        assert cutting.rerank(QUERY, texts) == llm.rerank(QUERY, texts, **cut)
        assert cutting.fingerprint != llm.fingerprint


def test_each_model_is_listed_and_has_its_own_fingerprint(server, names):
    listed = {
        own["id"]: own["max_model_len"] for own in server.http.get("/v1/models").json()["data"]
    }
    assert listed == {"chat": 2048, names[0]: LIMIT, names[1]: LIMIT}
    replies = [
        post(server, "/v1/completions", prompt="a"),
        post(server, "/v1/embeddings", input="a"),
        post(server, "/rerank", query="a", documents=["b"]),
    ]
    assert [reply["model"] for reply in replies] == ["chat", *names]
    assert len({reply["system_fingerprint"] for reply in replies}) == 3


def test_chat_and_queries_go_on_during_an_index_and_nothing_changes_a_bit(server):
    def chat():
        return post(server, "/v1/completions", prompt="a", seed=1, logprobs=1)["choices"]

    def query():
        return post(server, "/v1/embeddings", input=TEXTS[-2])["data"][0]["embedding"]

    alone, finished = (chat(), query()), 0
    with ThreadPoolExecutor(1) as thread:
        index = thread.submit(post, server, "/v1/embeddings", input=[TEXTS[-2]] * 256)
        while not index.done():
            assert (chat(), query()) == alone
            finished += not index.done()
    assert finished >= 2
    assert all(own["embedding"] == alone[1] for own in index.result()["data"])


def test_a_client_that_leaves_disturbs_nobody(server):
    expected = post(server, "/v1/embeddings", input=QUERY)["data"]
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/embeddings", json={"input": [TEXTS[-2]] * 2048}, timeout=0.5)
    assert post(server, "/v1/embeddings", input=QUERY)["data"] == expected
    assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": ["a", "a " * 400]}, f"{LIMIT} tokens, and input[1] has 402"),
        ("/v1/embeddings", {"input": "a" * 10**6}, "1000000 characters"),
        ("/v1/embeddings", {"input": [[0] + [2] * 300]}, "has 301 tokens"),
        ("/v1/embeddings", {"input": [99_000]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": [[99, 19]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": "a", "add_special_tokens": False}, "only for token ids"),
        ("/rerank", {"query": "a", "documents": ["a"], "add_special_tokens": False}, "add_special"),
        ("/rerank", {"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields"),
        ("/rerank", {"query": "a", "documents": ["a"], "instruction": "b"}, "instruction"),
        ("/rerank", {"query": "a", "documents": ["a"], "max_tokens_per_query": 1}, "per_query"),
        ("/v1/embeddings", {"input": ["a", 1.5]}, "input[1] must be text"),
        ("/v1/embeddings", {"input": [[1, True]]}, "input[0] must be text"),
        ("/v1/embeddings", {"input": []}, "from 1 to 2048"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "from 1 to 2048"),
        ("/v1/embeddings", {"input": [[0] + [2] * 299] * 2000}, "split it"),
        ("/v1/embeddings", {"input": "a", "dimensions": 25}, "this model's 24"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "x"}, "query"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 301}, "from 3 to"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, "normalize"),
        ("/v1/embeddings", {"input": "a", "model": "chat"}, "`chat` cannot do this"),
        ("/rerank", {"query": "a", "documents": ["a", PROSE]}, "tokens with the query"),
        ("/rerank", {"query": "a", "documents": [{"title": "a"}]}, "documents[0] must be text"),
        ("/rerank", {"query": "a", "texts": [PROSE]}, "texts[0] has"),
        ("/rerank", {"query": "a"}, "documents must have from 1"),
        ("/rerank", {"query": PROSE, "documents": ["a"], "max_tokens_per_doc": 9}, "the query"),
        ("/rerank", {"query": "a", "documents": ["a"], "max_tokens_per_doc": -1}, "max_tokens_per"),
        ("/embed", {"inputs": PROSE}, "--auto-truncate"),
        (
            "/embed",
            {"inputs": PROSE, "truncate": True, "truncation_direction": "Left"},
            "direction",
        ),
        ("/v1/embeddings", {"input": PROSE, "truncate": "START"}, "truncate"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "2 texts for 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_its_cause(server, path, body, words):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_an_embedder_alone_says_what_it_lacks(names):
    with serving(names[0], "--auto-truncate") as server:
        assert post(server, "/v1/embeddings", input=PROSE)["usage"]["total_tokens"] == LIMIT
        assert server.http.post("/embed", json={"inputs": PROSE, "truncate": False}).is_client_error
        assert post(server, "/v1/embeddings", input=PROSE, truncate_prompt_tokens=9)["usage"] == {
            "prompt_tokens": 9,
            "total_tokens": 9,
        }
        reply = server.http.post("/v1/chat/completions", json={"messages": []})
        assert reply.status_code == 404 and "--embedding-model" in reply.text
        assert server.http.get("/health").is_success and server.http.get("/metrics").is_success


def test_a_batch_file_may_embed_and_rerank_and_a_bad_line_fails_alone(names, llm, tmp_path):
    bodies = [
        ("/v1/rerank", {"query": QUERY, "documents": TEXTS}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/embeddings", {"input": PROSE}),
        *(("/v1/embeddings", {"input": text}) for text in TEXTS),
    ]
    lines = [{"custom_id": str(i), "url": url, "body": b} for i, (url, b) in enumerate(bodies)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    command = [
        "cpuinfer",
        "run-batch",
        names[0],
        "--rerank-model",
        names[1],
        "-i",
        "in",
        "-o",
        "out",
    ]
    subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, check=True)
    replies = [json.loads(line)["response"] for line in (tmp_path / "out").read_text().splitlines()]
    assert [reply["status_code"] for reply in replies[:4]] == [200, 404, 400, 200]
    assert replies[0]["body"]["results"][0]["index"] == llm.rerank(QUERY, TEXTS)[0].index
    vectors = [reply["body"]["data"][0]["embedding"] for reply in replies[3:]]
    assert vectors == [own.outputs.embedding for own in llm.embed(TEXTS)]

    # The flag that the error names finishes the same file.
    subprocess.run([sys.executable, "-m", *command, "--auto-truncate"], cwd=tmp_path, check=True)
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [each["custom_id"] for each in results if each["error"]] == ["1"]
