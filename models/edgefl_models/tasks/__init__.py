"""The tasks that a job's data.task can choose. None of them needs torch."""

import pkgutil

from edgefl_models.errors import EdgeflError
from edgefl_models.tasks.base import Task

TASKS = {
    "classify": "edgefl_models.tasks.classify:Classify",
    "regress": "edgefl_models.tasks.regress:Regress",
    "masked-lm": "edgefl_models.tasks.masked_lm:MaskedLanguage",
    "causal-lm": "edgefl_models.tasks.causal_lm:CausalLanguage",
    "seq2seq": "edgefl_models.tasks.seq2seq:SequenceToSequence",
    "span-qa": "edgefl_models.tasks.span_qa:SpanAnswers",
}


def task_class(name: str) -> type[Task]:
    if name not in TASKS:
        raise EdgeflError(f'data.task is "{name}". Choose from: {", ".join(TASKS)}.')
    return pkgutil.resolve_name(TASKS[name])
