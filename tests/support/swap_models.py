"""Several kinds of model, each as a module that maps a batch to a loss."""

import torch
from tiny_transformer import TinyTransformer
from torch import nn
from torch.utils.checkpoint import checkpoint


def transformer(batch=4, context=32, width=32, depth=4, device="cpu"):
    torch.manual_seed(0)
    model = TinyTransformer(context, width, depth)
    return model.to(device), torch.randint(256, (batch, context + 1)).to(device)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()

        def convolution(*sizes, stride=1):
            return nn.Conv2d(*sizes, stride, sizes[2] // 2, bias=False), nn.BatchNorm2d(sizes[1])

        self.branch = nn.Sequential(
            *convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            *convolution(width, width, 3, stride=stride),
            nn.ReLU(inplace=True),
            *convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Sequential(
            *(convolution(inputs, 4 * width, 1, stride=stride) * (inputs != 4 * width))
        )

    def forward(self, x):
        y = self.branch(x)
        y += self.shortcut(x)
        return y.relu_()


class ResNet(nn.Module):
    """With a width of 64 and stages of 3, 4, 6 and 3 blocks, this is ResNet-50."""

    def __init__(self, width, stages):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 7, 2, 3, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
        )
        self.blocks, channels = nn.Sequential(), width
        for stage, count in enumerate(stages):
            for index in range(count):
                self.blocks.append(Bottleneck(channels, width << stage, 2 if stage and not index else 1))
                channels = 4 * width << stage
        self.head = nn.Linear(channels, 1000)

    def forward(self, images):
        logits = self.head(self.blocks(self.stem(images)).mean((2, 3)))
        labels = torch.arange(len(images), device=images.device) % logits.shape[1]
        return nn.functional.cross_entropy(logits, labels)


def resnet(batch=4, side=64, width=8, stages=(2, 2, 2), device="cpu"):
    torch.manual_seed(0)
    return ResNet(width, stages).to(device), torch.randn(batch, 3, side, side).to(device)


class GatedLayer(nn.Module):
    def __init__(self, width, dilation):
        super().__init__()
        self.dilated = nn.Conv1d(width, 2 * width, 2, dilation=dilation)
        self.residual, self.skip = nn.Conv1d(width, width, 1), nn.Conv1d(width, width, 1)

    def forward(self, both):
        x, skips = both.chunk(2, 1)
        signal, gate = self.dilated(nn.functional.pad(x, (self.dilated.dilation[0], 0))).chunk(2, 1)
        z = signal.tanh() * gate.sigmoid()
        return torch.cat([x + self.residual(z), skips + self.skip(z)], 1)


class WaveNet(nn.Module):
    """Its output layer shares the embedding's weight, and is never called as a module."""

    def __init__(self, width, depth):
        super().__init__()
        self.embedding = nn.Embedding(64, width)
        self.blocks = nn.Sequential(*(GatedLayer(width, 2 ** (index % 5)) for index in range(depth)))

    def forward(self, samples):
        x = self.embedding(samples[:, :-1]).transpose(1, 2)
        skips = self.blocks(torch.cat([x, torch.zeros_like(x)], 1)).chunk(2, 1)[1]
        logits = nn.functional.linear(skips.relu().transpose(1, 2), self.embedding.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1), samples[:, 1:].flatten())


def wavenet(batch=2, length=32, width=32, depth=10, device="cpu"):
    torch.manual_seed(0)
    return WaveNet(width, depth).to(device), torch.randint(64, (batch, length + 1)).to(device)


class CausalLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


def distilgpt2(batch=1, context=128, device="cpu"):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    torch.manual_seed(0)
    return CausalLoss(model).to(device), torch.randint(model.config.vocab_size, (batch, context)).to(device)


def gpt2(batch=2, context=256, depth=6, width=768, vocabulary=50_257, device="cpu"):
    """By default it has distilgpt2's shape, with random weights."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = CausalLoss(GPT2LMHeadModel(GPT2Config(n_layer=depth, n_embd=width, vocab_size=vocabulary)))
    return model.to(device), torch.randint(vocabulary, (batch, context)).to(device)


def llama(batch=4, context=256, depth=8, width=576, device="cpu"):
    """SmolLM2-135M's blocks, with random weights and a small vocabulary."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(
        vocab_size=2048, hidden_size=width, intermediate_size=width * 8 // 3, num_hidden_layers=depth, **heads
    )
    return CausalLoss(LlamaForCausalLM(config)).to(device), torch.randint(2048, (batch, context)).to(device)


class Checkpointed(nn.Module):
    def __init__(self, block, reentrant):
        super().__init__()
        self.block, self.reentrant = block, reentrant

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


def checkpointed(model, reentrant=False):
    """Changes the model, so that it recomputes each block."""
    if isinstance(model, CausalLoss):
        model.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    else:
        model.blocks = nn.Sequential(*(Checkpointed(block, reentrant) for block in model.blocks))
    return model
