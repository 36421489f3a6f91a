"""Writes tests/reference/pooling: tiny embedding models and rerankers, and what sentence-transformers gives for them
and for two real ones. It needs torch and sentence-transformers, which the tests themselves do not."""

import json
import shutil
import tempfile
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from harness.cluster import ROOT

FOLDER = ROOT / "tests/reference/pooling"
QUERY = "Why is the sky blue?"
TEXTS = [
    "Air scatters blue light more than red, so the sky looks blue.",
    "Cats purr.",
    "Zürich, 東京 and São Paulo 🌍",
    "a",
    " ".join(f"Sentence {number} is about {'sea' if number % 3 else 'sky'}." for number in range(14)),
    # More than any of the models takes.
    " ".join(f"The colour of day {number} was {'blue' if number % 7 else 'grey'}." for number in range(90)),
]
SPECIAL = ["<s>", "<pad>", "</s>"]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"vocab_size": 256 + len(SPECIAL), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
ENCODER = SIZES | {"max_position_embeddings": 602, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
DECODER = SIZES | {"max_position_embeddings": 600, "num_key_value_heads": 1, "head_dim": 32}
JUDGE = "{% for it in messages %}<s>{{ it.role }}: {{ it.content }}\n{% endfor %}Is it relevant?</s>"


def save_base(folder: str, model: Any, template: str | None = None) -> str:
    """With a token for each byte, and weights that are exact in bf16 and large enough for each to matter."""
    with torch.no_grad():
        for name, weights in model.named_parameters():
            is_norm = "norm" in name.lower() and name.endswith("weight")
            weights.normal_(float(is_norm), 0.3 if weights.dim() == 1 else 0.15)
    model.bfloat16().save_pretrained(folder)
    letters = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if template is None:
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    names = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    wrapped = transformers.TokenizersBackend(tokenizer_object=tokenizer, model_max_length=600, **names)
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)
    return folder


def tiny_models(scratch: str) -> dict[str, Any]:
    def base(name: str, model: Any, template: str | None = None, **options: str) -> Transformer:
        folder = save_base(f"{scratch}/{name}", model, template)
        return Transformer(folder, model_kwargs={"dtype": torch.float32}, **options)

    def classifier(name: str, model: Any) -> CrossEncoder:
        return CrossEncoder(modules=[base(name, model, transformer_task="sequence-classification")])

    roberta = base("a", transformers.RobertaModel(transformers.RobertaConfig(**ENCODER), add_pooling_layer=False))
    llama = base("b", transformers.LlamaModel(transformers.LlamaConfig(**DECODER)))
    qwen = base("c", transformers.Qwen3Model(transformers.Qwen3Config(**DECODER)))
    judge = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**DECODER))
    xlm = transformers.XLMRobertaForSequenceClassification(transformers.XLMRobertaConfig(**ENCODER, num_labels=1))
    scorer = transformers.Qwen3ForSequenceClassification(transformers.Qwen3Config(**DECODER, num_labels=1))
    return {
        "roberta_dense": SentenceTransformer(
            modules=[roberta, Pooling(64, ("cls", "max", "mean_sqrt_len_tokens")), Dense(192, 24), Normalize()]
        ),
        "llama_mean": SentenceTransformer(modules=[llama, Pooling(64, ("weightedmean", "mean"))]),
        "qwen3_last_token": SentenceTransformer(
            modules=[qwen, Pooling(64, "lasttoken"), Normalize()],
            prompts={"query": "Find this: ", "document": "Text: "},
            default_prompt_name="document",
        ),
        "xlm_roberta_reranker": classifier("d", xlm),
        "qwen3_classifier": classifier("e", scorer),
        "qwen3_judge": CrossEncoder(
            modules=[base("f", judge, JUDGE, transformer_task="text-generation"), LogitScore(70, 90)],
            prompts={"judge": "Answer yes or no."},
            default_prompt_name="judge",
        ),
    }


def expected(name: str) -> dict[str, Any]:
    def rounded(values: Any) -> list[float]:
        return [round(float(value), 6) for value in values]

    options: dict[str, Any] = {"model_kwargs": {"dtype": torch.float32}}
    path = str(FOLDER / name) if (FOLDER / name).exists() else name
    if any(word in name for word in ("reranker", "classifier", "judge", "cross-encoder")):
        return {"scores": rounded(CrossEncoder(path, **options).predict([(QUERY, it) for it in TEXTS], batch_size=1))}
    model = SentenceTransformer(path, **options)
    scores = model.similarity(model.encode_query([QUERY]), model.encode_document(TEXTS))[0]
    return {"scores": rounded(scores), "embeddings": [rounded(it) for it in model.encode(TEXTS, batch_size=1)]}


def main() -> None:
    torch.manual_seed(1)
    shutil.rmtree(FOLDER, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        tiny = tiny_models(scratch)
        for name, model in tiny.items():
            model.bfloat16().save(str(FOLDER / name), create_model_card=False)
    names = [*tiny, "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
    answers = {"query": QUERY, "texts": TEXTS, "models": {name: expected(name) for name in names}}
    (FOLDER / "expected.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main()
