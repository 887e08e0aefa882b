"""Chooses the GGUF files of a repository that hold the wanted quantisation."""

import re
from collections.abc import Collection

from cpuinfer.checkpoint.gguf.header import parts_of
from cpuinfer.errors import CpuinferError

DEFAULT_TYPE = "Q4_K_M"
_FALLBACK_TYPE = "Q8_0"
_DRAFT = "mtp|eagle3|dflash|dspark"
# Vision projectors, draft heads, and the two halves of a model whose embedding table is apart.
_NO_MODEL = re.compile(rf"mmproj|(^|/)({_DRAFT}|(no-)?ple)[-_.][^/]*$", re.IGNORECASE)
_MAYBE_DRAFT = re.compile(rf"(?<![a-z0-9])({_DRAFT})(?![a-z0-9])", re.IGNORECASE)
_DRAFT_HEAD = re.compile(r"(^|/)mtp[-_.][^/]*gguf$", re.IGNORECASE)
_WORD = re.compile(r"[A-Z0-9]+")
_LABEL = re.compile(r"(?<![A-Z0-9])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|(?:MX|NV)FP4\w*))")
_FIRST_PART = re.compile(r"-00001-of-\d{5}(?=\.gguf$)")


def models_among(files: Collection[str]) -> list[str]:
    """Returns the first file of each GGUF model. Of a whole and a split copy, the whole counts."""
    first_parts = {parts_of(file)[0] for file in files if _is_model(file)}
    # A model that has a draft head may say so in its name, but then the others beside it do too.
    found = {file for file in first_parts if not _MAYBE_DRAFT.search(file)} or first_parts
    whole = {_base_name(file) for file in found if not _FIRST_PART.search(file)}
    copies = {file for file in found if _FIRST_PART.search(file) and _base_name(file) in whole}
    return sorted(found - copies)


def draft_heads_among(files: Collection[str], model: str) -> list[str]:
    """Returns the files of the draft head that goes best with a model's file, if there is one."""
    heads = [file for file in files if _DRAFT_HEAD.search(file)]
    return _companion(heads, model, (_label(model), "Q4_0", _FALLBACK_TYPE))


def projectors_among(files: Collection[str], model: str) -> list[str]:
    """Returns the files of the vision projector that goes with a model's file, if there is one.

    Beside other models, a projector must be named after this one.
    """
    model_words = _name_words(model)
    is_alone = all(_name_words(other) == model_words for other in models_among(files))

    def fits(file: str) -> bool:
        words = _name_words(file) - {"MMPROJ", "MODEL"}
        return is_alone or (bool(words) and words <= model_words)

    projectors = [f for f in files if "mmproj" in f.lower() and f.endswith(".gguf") and fits(f)]
    return _companion(projectors, model, ("F16", "BF16", "F32", _FALLBACK_TYPE))


def _name_words(file: str) -> set[str]:
    return set(_WORD.findall(_base_name(file).replace(_label(file), ""))) - {"GGUF"}


def _companion(files: list[str], model: str, types: tuple[str, ...]) -> list[str]:
    """Of these files, picks the one whose name is most like the model's, in the best type."""

    def rank(file: str) -> tuple[int, int, str]:
        preference = types.index(_label(file)) if _label(file) in types else len(types)
        return -len(_name_words(file) & _name_words(model)), preference, file

    return parts_of(min(files, key=rank)) if files else []


def gguf_hint(files: Collection[str]) -> str:
    found = models_among(files)
    return f"; name one of its GGUF files, such as {found[0]}" if found else ""


def choose(repository: str, files: Collection[str], wanted: str | None) -> list[str]:
    """Returns the files of one model. `wanted` is a quantisation or a file's name, in any case."""
    for file in files:
        if wanted and file.endswith(".gguf") and file.upper() == wanted.upper():
            return parts_of(file)
    labels = {file: _label(file) or file for file in models_among(files)}
    if not labels:
        raise CpuinferError(f"{repository} has no GGUF models; leave :{wanted} out")
    if not wanted and len(labels) == 1:
        return parts_of(min(labels))
    types = [wanted.upper()] if wanted else [DEFAULT_TYPE, _FALLBACK_TYPE]
    for name in (prefix + kind for kind in types for prefix in ("", "UD-")):
        found = [file for file, label in labels.items() if label == name]
        if len(found) == 1:
            return parts_of(found[0])
        if found:
            raise _ask_for_a_name(repository, f"several {name}", found)
    raise _ask_for_a_name(repository, "no " + " or ".join(types), sorted(set(labels.values())))


def _ask_for_a_name(repository: str, fault: str, choices: list[str]) -> CpuinferError:
    return CpuinferError(
        f"{repository} has {fault} files; "
        f"name one as {repository}:{choices[0]}, from {', '.join(choices)}"
    )


def _is_model(file: str) -> bool:
    # A model that was quantised with an importance matrix may say so, beside its type.
    is_imatrix = "imatrix" in file.lower() and not re.match("(UD-)?[IT]?Q", _label(file))
    return file.endswith(".gguf") and not is_imatrix and not _NO_MODEL.search(file)


def _label(file: str) -> str:
    labels: list[str] = _LABEL.findall(file.upper())
    return labels[-1] if labels else ""


def _base_name(file: str) -> str:
    """Returns a file's name without its folder and the number of its part."""
    return _FIRST_PART.sub("", file).rpartition("/")[2].upper()
