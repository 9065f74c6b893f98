"""More architectures with random weights, to show how far the main table's results carry.

Each maps a batch to a loss, as in tests/support/recompute_models.py.
"""

import torch
import transformers as hf
from recompute_models import ClassLoss
from swap_models import CausalLoss
from torch import nn

WORDS = 2048


class TranscriptionLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, features):
        labels = torch.arange(64 * len(features)).view(len(features), 64)
        return self.model(input_features=features, labels=labels, use_cache=False).loss


class DenoisingLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return (self.model(images, torch.arange(len(images))).sample - images).square().mean()


def mixtral():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6, "num_local_experts": 8}
    config = hf.MixtralConfig(vocab_size=WORDS, num_attention_heads=8, num_key_value_heads=2, **sizes)
    return CausalLoss(hf.MixtralForCausalLM(config)), torch.randint(WORDS, (6, 256))


def gemma3():
    sizes = {"hidden_size": 320, "intermediate_size": 1024, "num_hidden_layers": 6, "head_dim": 64}
    config = hf.Gemma3TextConfig(
        vocab_size=WORDS, num_attention_heads=4, num_key_value_heads=1, sliding_window=128, **sizes
    )
    return CausalLoss(hf.Gemma3ForCausalLM(config)), torch.randint(WORDS, (6, 256))


def mamba2():
    """On the CPU it runs transformers' reference scan, which is many small calls with little arithmetic."""
    sizes = {"hidden_size": 128, "num_hidden_layers": 6, "num_heads": 8, "head_dim": 32, "state_size": 32}
    config = hf.Mamba2Config(vocab_size=WORDS, n_groups=1, chunk_size=32, **sizes)
    return CausalLoss(hf.Mamba2ForCausalLM(config)), torch.randint(WORDS, (4, 256))


def deberta():
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 4}
    positions = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 64}
    config = hf.DebertaV2Config(vocab_size=WORDS, num_labels=8, pooler_hidden_size=256, **sizes, **positions)
    return ClassLoss(hf.DebertaV2ForSequenceClassification(config)), torch.randint(WORDS, (8, 192))


def whisper():
    sizes = {"d_model": 256, "encoder_ffn_dim": 1024, "decoder_ffn_dim": 1024, "max_source_positions": 400}
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 0}
    config = hf.WhisperConfig(vocab_size=WORDS, **sizes, **heads, **tokens)
    return TranscriptionLoss(hf.WhisperForConditionalGeneration(config)), torch.randn(6, 80, 800)


def swin():
    config = hf.SwinConfig(embed_dim=48, num_labels=1000)
    return ClassLoss(hf.SwinForImageClassification(config)), torch.randn(8, 3, 224, 224)


def mobilenet():
    config = hf.MobileNetV2Config(num_labels=1000)
    return ClassLoss(hf.MobileNetV2ForImageClassification(config)), torch.randn(8, 3, 224, 224)


def unet():
    import diffusers

    model = diffusers.UNet2DModel(
        block_out_channels=(32, 64, 128),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
    )
    return DenoisingLoss(model), torch.randn(6, 3, 64, 64)


OTHER_FAMILIES = {
    "Mixtral": mixtral,
    "Gemma-3": gemma3,
    "Mamba-2": mamba2,
    "DeBERTa": deberta,
    "Whisper": whisper,
    "Swin": swin,
    "MobileNetV2": mobilenet,
    "U-Net": unet,
}
