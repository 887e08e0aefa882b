"""What `LLM.get_tokenizer` returns: the model's tokenizer and template, by transformers' names."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

from cpuinfer.errors import RequestError
from cpuinfer.generation.request import Conversation
from cpuinfer.images.conversation import ImagePart
from cpuinfer.llm.arguments import listed_conversations
from cpuinfer.loading.registry import ChatModel
from cpuinfer.text.chat.messages import normalise


class BatchEncoding(dict[str, Any]):
    """Has `input_ids` and `attention_mask`, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class ScriptTokenizer:
    def __init__(self, model: ChatModel) -> None:
        self._tokenizer, self._template = model.tokenizer, model.template
        self._takes_images = model.vision is not None
        named = model.tokenizer.named
        self.chat_template = model.template.source
        self.vocab_size = model.tokenizer.vocab_size
        self.all_special_ids = sorted(model.tokenizer.special_ids)
        self.bos_token, self.bos_token_id = named.get("bos_token"), model.tokenizer.bos_id
        self.eos_token, self.eos_token_id = named.get("eos_token"), model.tokenizer.eos_id
        self.pad_token = named.get("pad_token")
        self.pad_token_id = model.tokenizer.token_id(self.pad_token or "")

    def __len__(self) -> int:
        return self.vocab_size

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> BatchEncoding:
        if isinstance(text, str):
            return _encoding([self.encode(text, add_special_tokens)], is_batch=False)
        return _encoding([self.encode(each, add_special_tokens) for each in text], is_batch=True)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = token_ids if isinstance(token_ids, Iterable) else [token_ids]
        return self._tokenizer.decode(map(int, ids), skip_special_tokens)

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if isinstance(tokens, str):
            return self._tokenizer.token_id(tokens)
        return [self._tokenizer.token_id(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        if isinstance(ids, Iterable):
            return [self._tokenizer.token_name(token) for token in ids]
        return self._tokenizer.token_name(ids)

    def apply_chat_template(
        self,
        conversation: Conversation | Sequence[Conversation],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """Return the ids, or the text, of a conversation or of each of a list of them."""
        for name in ("chat_template", "return_tensors"):
            if variables.get(name) is not None:
                raise RequestError(f"apply_chat_template does not take `{name}`.", name)
        write = self._template.encode if tokenize else self._template.text
        conversations = listed_conversations(conversation)
        if self._takes_images and any(map(_has_images, conversations)):
            raise RequestError("apply_chat_template takes no images; use LLM.chat.", "messages")
        prompts = [
            write(
                messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                kwargs=variables,
            )
            for messages in conversations
        ]
        is_batch = conversations is conversation
        if tokenize and return_dict:
            return _encoding(prompts, is_batch)
        return prompts if is_batch else prompts[0]


def _encoding(rows: Sequence[Sized], is_batch: bool) -> BatchEncoding:
    masks = [[1] * len(ids) for ids in rows]
    if is_batch:
        return BatchEncoding(input_ids=rows, attention_mask=masks)
    return BatchEncoding(input_ids=rows[0], attention_mask=masks[0])


def _has_images(messages: Conversation) -> bool:
    contents = (message["content"] for message in normalise(messages, True))
    return any(isinstance(part, ImagePart) for content in contents for part in content)
