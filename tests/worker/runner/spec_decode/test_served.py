"""Through HTTP: what ends or divides a message may stand inside a run of accepted drafts."""

import os
import signal

from tests.support.chat_files import SPECIALS, write_chat_files
from tests.support.metrics import Metrics
from tests.support.server import eventually, running_server
from tests.support.streams import Stream, results, sixteen_bodies, start_streams
from tests.worker.runner.spec_decode.drafting import speculative, write_with_draft


def test_streams_are_the_same_with_mtp_also_across_a_crash(tmp_path):
    folder = write_with_draft(tmp_path, damping=0.05)
    thinking = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 300, "temperature": 1.5}
    # The reasoning should close soon, and no token that opens a turn should come first.
    tags = {name: write_chat_files(folder).token_to_id(name) for name in ("</think>", *SPECIALS)}
    thinking["logit_bias"] = {token: 6 if name == "</think>" else -100 for name, token in tags.items()}
    letters = [*"aeiou", *"AEIOU"]
    bodies = sixteen_bodies(300) + [thinking | {"seed": seed, "stop": letters} for seed in range(12)]
    with running_server(folder) as server:
        expected = results([Stream(server.url, body) for body in bodies])
    assert any(
        (0, "reasoning") in each and (0, "content") in each and each[0, "finish"] == "stop"
        for each in expected[16:]
    )

    with running_server(folder, "--speculative-config", speculative("mtp", 5)) as server:
        streams = start_streams(server.url, bodies[:16])
        os.kill(server.pids()["scheduler"], signal.SIGKILL)
        assert results([*streams, *(Stream(server.url, body) for body in bodies[16:])]) == expected
        eventually(lambda: Metrics(server.url)("vllm:spec_decode_num_accepted_tokens_total") > 1000, 10)
        metrics = Metrics(server.url)
        drafts, tokens = (
            metrics(f"vllm:spec_decode_num_{name}_total") for name in ("drafts", "draft_tokens")
        )
        assert drafts < tokens <= 5 * drafts
        by_position = [
            metrics("vllm:spec_decode_num_accepted_tokens_per_pos_total", position=str(position))
            for position in range(5)
        ]
        assert by_position == sorted(by_position, reverse=True) and by_position[0] <= drafts
        assert sum(by_position) == metrics("vllm:spec_decode_num_accepted_tokens_total")
