"""The checkpoints that the API tests serve."""

from itertools import pairwise

import torch

from tests.support.chat_files import write_chat_files
from tests.support.checkpoints import read_tensors, write_checkpoint, write_tensors

CONTEXT = 8192  # what the shared request cases assume
AGENT_CONTEXT = 2048
SMALL = {"max_position_embeddings": CONTEXT, "num_hidden_layers": 2}

THOUGHT, REMARK, TOOL, KEY, VALUE = "I should read it.", "Reading now.", "files__read", "path", "notes.txt"
TURN = [
    *("<think>", THOUGHT, "</think>", REMARK),
    *("<tool_call>", TOOL, "<arg_key>", KEY, "</arg_key>", "<arg_value>", VALUE, "</arg_value>"),
    *("</tool_call>", "<|observation|>"),
]
LINE = 'rows = [r for r in rows if r["a"] < 9]\n'
PAGE = "word " * 200  # this and LINE are one token each, so that a long output takes few steps


def write_random(folder):
    return write_checkpoint(folder, **SMALL)


def write_agent(folder):
    """Weights under which each token of TURN calls for the next, and failing that for the end of the turn.

    No layer adds to the residual, so the logits are the column of the head that the last token picks.
    """
    write_checkpoint(folder, max_position_embeddings=AGENT_CONTEXT, num_hidden_layers=1)
    token = write_chat_files(folder, [THOUGHT, REMARK, TOOL, KEY, VALUE, LINE, PAGE]).token_to_id
    tensors = read_tensors(folder)
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "embed_tokens.weight", "lm_head.weight")):
            tensor.zero_()
    tensors["model.norm.weight"].fill_(1)
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    embedding[:, 0] = 1
    head[token("<|user|>")] = 3
    for state, (last, following) in enumerate(pairwise(TURN), 1):
        embedding[token(last)] = torch.eye(embedding.shape[1])[state]
        head[token(following), state] = 6
    write_tensors(folder, tensors)
    return folder
