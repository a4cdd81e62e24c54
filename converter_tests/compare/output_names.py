"""What the words of an output's name say that it holds."""

import re

from ..core.task import TaskKind

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MEANINGS = {
    TaskKind.CLASSES: r"logits?|class(es|ifier|ification)?|scores?|(log)?prob(a|s|ability|abilities)?",
    TaskKind.MASKS: r"masks?|(sem)?seg(s|map|mask|ments?|mentation)?",
    TaskKind.EMBEDDING: r"emb(eds?|eddings?)?|feat(ure)?s?|hiddens?|pool(ed|er|ing)?|latents?|descriptors?",
    TaskKind.VALUES: r"depth(s|map)?|disp(arity)?|(key)?points?|landmarks?|coord(inate)?s?|audio|wave(form)?|flows?",
    TaskKind.BOXES: r"b?box(es)?|offsets?",
}


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def tasks_named(name: str) -> list[TaskKind]:
    """Return the task of each word that has one. The last says most: `audio_logits` are logits."""
    return [kind for word in words_of(name) for kind, pattern in _MEANINGS.items() if re.fullmatch(pattern, word)]
