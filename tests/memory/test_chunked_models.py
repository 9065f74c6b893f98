"""Unpatched Hugging Face architectures whose logits do not fit their budget."""

import pytest
import torch
import transformers as hf
from chunk_runs import compare, level, outcome

from stepkit.torch import MemoryBudget

WORDS, TOKENS = 8192, (2, 128)
LOGIT_BYTES = 4 * WORDS * TOKENS[0] * TOKENS[1]
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": WORDS,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA = {"intermediate_size": 64, "num_key_value_heads": 1}
NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
BERT = {"intermediate_size": 64, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CAUSAL = {
    **dict.fromkeys(
        [
            "llama",
            "mistral",
            "qwen2",
            "qwen3",
            "phi",
            "phi3",
            "olmo",
            "olmo2",
            "stablelm",
            "starcoder2",
            "smollm3",
        ],
        LLAMA,
    ),
    **dict.fromkeys(["gemma", "gemma2", "gemma3_text"], LLAMA | {"head_dim": 16}),
    "cohere": LLAMA,
    "granite": LLAMA | {"logits_scaling": 4.0},
    "mixtral": LLAMA | {"num_local_experts": 2, "experts_implementation": "eager"},
    "gpt2": NO_DROPOUT,
    "gpt_bigcode": NO_DROPOUT,
    "gptj": {"rotary_dim": 8},
    "gpt_neox": {"intermediate_size": 64},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "dropout": 0.0},
    "bloom": {},
    "falcon": {},
}
OTHERS = {
    "bert": (hf.AutoModelForMaskedLM, BERT),
    "roberta": (hf.AutoModelForMaskedLM, BERT),
    "t5": (
        hf.AutoModelForSeq2SeqLM,
        {"d_ff": 64, "d_kv": 16, "num_decoder_layers": 1, "dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
    "bart": (
        hf.AutoModelForSeq2SeqLM,
        {
            "encoder_layers": 1,
            "decoder_layers": 1,
            "encoder_ffn_dim": 64,
            "decoder_ffn_dim": 64,
            "decoder_attention_heads": 2,
            "dropout": 0.0,
        },
    ),
}
MODELS = {name: (hf.AutoModelForCausalLM, sizes) for name, sizes in CAUSAL.items()} | OTHERS


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in MODELS]
    + [
        (name, options)
        for name in ("llama", "gemma2", "bert")
        for options in ({"autocast": torch.bfloat16}, {"dtype": torch.bfloat16})
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*ran in chunks")
def test_the_loss_and_every_gradient(name, options):
    def program(model):
        return model(input_ids=tokens, labels=labels).loss

    torch.manual_seed(0)
    kind, sizes = MODELS[name]
    model = kind.from_config(hf.AutoConfig.for_model(name, **SIZES | sizes))
    tokens = torch.randint(3, WORDS, TOKENS)
    labels = tokens.where(torch.rand(TOKENS) > 0.1, -100)
    weights = sum(p.nbytes for p in model.parameters())
    room = (3 * weights + LOGIT_BYTES) // (2 if "dtype" in options else 1)
    *_, report = compare(model, program, lambda: MemoryBudget(level() + room), **options)
    assert report.approximations == [
        f"a linear layer from 32 to {WORDS} features ran in chunks of rows, with the calls that follow it"
    ]
    assert report.peak_bytes <= report.budget


@pytest.mark.parametrize("copies", [1.25, 1.75, 2.25, 2.75, 3.5])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:.*ran in chunks")
def test_no_budget_between_chunks_and_whole_logits_is_refused(autocast, copies):
    def program(head):
        return torch.nn.functional.cross_entropy(head(hidden), labels)

    torch.manual_seed(0)
    hidden, labels = torch.randn(256, 32), torch.randint(WORDS, (256,))
    head = torch.nn.Linear(32, WORDS)
    budget = MemoryBudget(level() + int(copies * LOGIT_BYTES))
    for _ in range(3):
        outcome(head, program, budget, autocast)
    assert budget.report().peak_bytes <= budget.report().budget
    assert bool(budget.report().approximations) == (copies < 3)
