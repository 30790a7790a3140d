"""lm-evaluation-harness gives the same results through the server as through transformers."""

import json

import pytest

from tests.support.oracle import TOLERANCE

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"question": "Which is a colour?", "choices": ["red", "spoon", "seven"], "answer": 0},
    {"question": "What is two and two?", "choices": ["a cat", "four", "north"], "answer": 1},
    {"question": "Wie heißt 好?", "choices": ["kalt", "grün", "gut"], "answer": 2},
    {"question": "Where do fish live, if they are given the choice?", "choices": ["sea", "sky"], "answer": 0},
]
TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "answer"},
    "generate_until": {
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 12, "do_sample": False},
    },
}


@pytest.mark.parametrize("kind", TASKS)
def test_a_local_task_scores_as_with_transformers(toy, oracle, kind, tmp_path):
    lm_eval = pytest.importorskip("lm_eval", reason="lm-eval is installed by `make test-all`")
    from datasets import Dataset, DatasetDict
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager
    from transformers import AutoTokenizer

    no_other_tasks = TaskManager(include_defaults=False)

    def evaluate(model):
        task = {
            "task": "local",
            "custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(QUESTIONS)),
            "test_split": "test",
            "output_type": kind,
            "doc_to_text": "Q: {{question}}\nA:",
            **json.loads(json.dumps(TASKS[kind])),  # the harness changes what it is given
        }
        found = lm_eval.simple_evaluate(model, tasks=[task], task_manager=no_other_tasks, bootstrap_iters=0)
        answers = [answer for sample in found["samples"]["local"] for answer in sample["filtered_resps"]]
        return found["results"]["local"], answers

    url = f"{toy.url}/v1/completions"
    metrics, answers = evaluate(
        LocalCompletionsAPI(url, model="served", tokenizer=str(toy.folder), batch_size=4)
    )
    expected_metrics, expected = evaluate(
        HFLM(oracle.model, tokenizer=AutoTokenizer.from_pretrained(toy.folder))
    )
    assert metrics == expected_metrics
    if kind == "generate_until":
        assert answers == expected
    else:
        assert [greedy for _, greedy in answers] == [greedy for _, greedy in expected]
        assert [score for score, _ in answers] == pytest.approx([s for s, _ in expected], abs=TOLERANCE)
