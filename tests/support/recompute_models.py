"""Hugging Face architectures with random weights, at the benchmarks' size or a test's.

Each maps a batch to a loss.
"""

import contextlib
import functools

import torch
import transformers as hf
from swap_models import CausalLoss
from torch import nn
from torch.utils.checkpoint import checkpoint


class ClassLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return self.model(inputs, labels=torch.arange(len(inputs), device=inputs.device)).loss


class TranslationLoss(nn.Module):
    """Each row of a batch is a source of `source_length` tokens, and then its target."""

    def __init__(self, model, source_length):
        super().__init__()
        self.model, self.source_length = model, source_length

    def forward(self, tokens):
        source, target = tokens.tensor_split([self.source_length], dim=1)
        return self.model(input_ids=source, labels=target.contiguous(), use_cache=False).loss


def llama(small=False):
    width, depth, tokens = (72, 3, (2, 64)) if small else (576, 8, (4, 256))
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "num_hidden_layers": depth}
    words = 128 if small else 2048
    config = hf.LlamaConfig(vocab_size=words, num_attention_heads=9, num_key_value_heads=3, **sizes)
    return CausalLoss(hf.LlamaForCausalLM(config)), torch.randint(words, tokens)


def gpt2(small=False):
    width, depth, tokens, words = (64, 3, (2, 64), 128) if small else (512, 6, (4, 256), 2048)
    config = hf.GPT2Config(
        vocab_size=words, n_embd=width, n_layer=depth, n_head=8, bos_token_id=0, eos_token_id=0
    )
    return CausalLoss(hf.GPT2LMHeadModel(config)), torch.randint(words, tokens)


def vit(small=False):
    width, depth, batch, side, patch = (48, 3, 2, 32, 4) if small else (384, 12, 6, 224, 16)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
    config = hf.ViTConfig(
        num_attention_heads=6, image_size=side, patch_size=patch, num_labels=10 if small else 1000, **sizes
    )
    return ClassLoss(hf.ViTForImageClassification(config)), torch.randn(batch, 3, side, side)


def resnet(small=False):
    sizes = {"embedding_size": 8, "hidden_sizes": [64, 96], "depths": [4, 2]} if small else {}
    config = hf.ResNetConfig(num_labels=10 if small else 1000, **sizes)
    images = torch.randn((4, 3, 48, 48) if small else (6, 3, 224, 224))
    return ClassLoss(hf.ResNetForImageClassification(config)), images


def t5(small=False):
    width, depth, rows, source, target, words = (
        (32, 2, 2, 48, 32, 128) if small else (256, 4, 6, 192, 128, 2048)
    )
    sizes = {"d_model": width, "d_ff": 3 * width, "d_kv": width // 4, "num_heads": 4, "num_layers": depth}
    config = hf.T5Config(vocab_size=words, feed_forward_proj="gated-gelu", decoder_start_token_id=0, **sizes)
    model = TranslationLoss(hf.T5ForConditionalGeneration(config), source)
    return model, torch.randint(words, (rows, source + target))


def bert():
    """Its dropout is the configuration's default, of 0.1 after the attention weights and each sublayer."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 4}
    model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=2048, num_labels=8, **sizes))
    return ClassLoss(model), torch.randint(2048, (8, 192))


def convnext():
    config = hf.ConvNextConfig(hidden_sizes=[48, 96, 192, 384], depths=[2, 2, 6, 2], num_labels=1000)
    return ClassLoss(hf.ConvNextForImageClassification(config)), torch.randn(8, 3, 224, 224)


def smollm2():
    """Six layers of SmolLM2-135M's sizes, with its whole vocabulary."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 9}
    config = hf.LlamaConfig(vocab_size=49_152, num_key_value_heads=3, tie_word_embeddings=True, **sizes)
    return CausalLoss(hf.LlamaForCausalLM(config)), torch.randint(49_152, (4, 256))


def host_bound_llama():
    """Its tensors are so small that all of a step's time is the host's, as it is on a fast GPU."""
    sizes = {"hidden_size": 32, "intermediate_size": 88, "num_hidden_layers": 24, "num_attention_heads": 4}
    config = hf.LlamaConfig(vocab_size=128, num_key_value_heads=2, **sizes)
    return CausalLoss(hf.LlamaForCausalLM(config)), torch.randint(128, (1, 32))


MODELS = {"Llama": llama, "GPT-2": gpt2, "ViT": vit, "ResNet-50": resnet}


def blocks_of(model):
    kinds = ("LlamaDecoderLayer", "GPT2Block", "ViTLayer", "ResNetBottleNeckLayer", "T5Block")
    kinds += ("BertLayer", "ConvNextLayer", "MixtralDecoderLayer", "Gemma3DecoderLayer", "Mamba2Block")
    kinds += ("DebertaV2Layer", "WhisperEncoderLayer", "WhisperDecoderLayer", "SwinLayer")
    kinds += ("MobileNetV2InvertedResidual", "ResnetBlock2D", "Attention")  # the last two are diffusers'
    return [module for module in model.modules() if type(module).__name__ in kinds]


@contextlib.contextmanager
def checkpointing(blocks, **options):
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, **options)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


class LowRankAdapter(nn.Module):
    """LoRA: a frozen linear layer, with a trained product of two thin matrices beside it."""

    def __init__(self, frozen, rank=8):
        super().__init__()
        self.frozen, self.dropout = frozen, nn.Dropout(0.05)
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)

    def forward(self, x):
        return self.frozen(x) + 2 * self.up(self.down(self.dropout(x)))


def with_lora(model):
    model.requires_grad_(False)
    for block in blocks_of(model):
        for name in ("q_proj", "v_proj"):
            setattr(block.self_attn, name, LowRankAdapter(getattr(block.self_attn, name)))
    return model
