"""Trains an EAGLE-3 head until it can recite a Llama model's greedy answers to a few prompts.

Usage, with the CPU vLLM's Python: fit_head.py MODEL PROMPTS FOLDER

vLLM loads the result like a published head. It is useless on other prompts, past ANSWER_TOKENS
and above temperature 0.
"""

import copy
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama as llama

ANSWER_TOKENS = 32
DEPTH = 3
DRAFT_VOCABULARY = 512
MLP_WIDTH = 256
EPOCHS = 40
UNSCORED = -100


@dataclass
class Lessons:
    """One row a prompt, padded on the right, where causal attention never looks."""

    taps: torch.Tensor
    """The target's states at each token."""

    next_embeddings: torch.Tensor
    """The token that the target chose there."""

    wanted: torch.Tensor
    """The token after that one, which the head has to guess."""


class Layer(nn.Module):
    """A Llama layer whose attention reads a token and a state side by side."""

    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        self.self_attn = llama.LlamaAttention(config, layer_idx=0)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.self_attn, name).out_features
            setattr(self.self_attn, name, nn.Linear(2 * size, outputs, bias=False))
        self.mlp = llama.LlamaMLP(config)
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (
            llama.LlamaRMSNorm(size, config.rms_norm_eps) for _ in range(3)
        )
        self.rotary = llama.LlamaRotaryEmbedding(config)

    def forward(self, embeddings, states):
        pairs = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(states)], dim=-1)
        angles = self.rotary(states, torch.arange(states.shape[1])[None])
        # With no mask, sdpa attention is causal.
        states = states + self.self_attn(pairs, position_embeddings=angles, attention_mask=None)[0]
        return states + self.mlp(self.post_attention_layernorm(states))


class Head(nn.Module):
    """Its attributes have the names under which vLLM looks for the weights."""

    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        self.fc = nn.Linear(3 * size, size, bias=False)
        self.midlayer = Layer(config)
        self.norm = llama.LlamaRMSNorm(size, config.rms_norm_eps)
        self.lm_head = nn.Linear(size, config.draft_vocab_size, bias=False)

    def forward(self, taps, embeddings):
        """The logits for each place in a draft; after the first, the head feeds on its output."""
        states, logits = self.fc(taps), []
        for _ in range(DEPTH):
            states = self.midlayer(embeddings, states)
            logits.append(self.lm_head(self.norm(states)))
            states = nn.functional.pad(states[:, :-1], (0, 0, 1, 0))
        return logits


def derive_config(target_config):
    config = copy.deepcopy(target_config)
    config.update(
        {
            "architectures": ["LlamaForCausalLMEagle3"],
            "num_hidden_layers": 1,
            "intermediate_size": MLP_WIDTH,
            "draft_vocab_size": DRAFT_VOCABULARY,
            "tie_word_embeddings": False,
        }
    )
    return config


@torch.no_grad()
def record_answer(target, tokenizer, prompt):
    """A row of each of the fields of Lessons."""
    chat = [{"role": "user", "content": prompt}]
    question = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    tokens = target.generate(**question, max_new_tokens=ANSWER_TOKENS, do_sample=False)[0]
    states = target.model(tokens[None], output_hidden_states=True).hidden_states
    count = target.config.num_hidden_layers
    # Where vLLM taps the target, unless a head's config says otherwise.
    taps = torch.cat([states[2], states[count // 2], states[count - 3]], dim=-1)[0]
    wanted = tokens.clone()
    wanted[: question["input_ids"].shape[1]] = UNSCORED
    return taps[:-2], target.get_input_embeddings()(tokens[1:-1]), wanted[2:]


def gather_lessons(target, tokenizer, prompts):
    rows = [record_answer(target, tokenizer, prompt) for prompt in prompts]
    taps, embeddings, wanted = zip(*rows, strict=True)
    return Lessons(
        pad_sequence(taps, batch_first=True),
        pad_sequence(embeddings, batch_first=True),
        pad_sequence(wanted, batch_first=True, padding_value=UNSCORED),
    )


def choose_vocabulary(lessons):
    """The target's id of each of the head's tokens: those in the answers, filled up with others."""
    needed = set(lessons.wanted.flatten().tolist()) - {UNSCORED}
    fillers = sorted(set(range(DRAFT_VOCABULARY)) - needed)
    return torch.tensor(sorted([*needed, *fillers[: DRAFT_VOCABULARY - len(needed)]]))


def train(head, lessons, vocabulary):
    """Returns the share of the answers' tokens that it guessed in the last epoch."""
    scored = lessons.wanted != UNSCORED
    labels = torch.searchsorted(vocabulary, lessons.wanted[scored]).repeat(DEPTH)
    # A few of the target's channels are so large that they would drown the rest.
    gain = 1 / lessons.taps[scored].std(dim=0).clamp(min=1)
    optimizer = torch.optim.Adam(head.parameters(), lr=1e-3)
    for _ in range(EPOCHS):
        drafts = head(lessons.taps * gain, lessons.next_embeddings)
        logits = torch.cat([each[scored] for each in drafts])
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
    with torch.no_grad():
        head.fc.weight *= gain
    return (logits.argmax(dim=-1) == labels).float().mean().item()


def main(model, prompts, folder):
    torch.manual_seed(0)
    # On a busy machine, threads that wait for each other take many times as long as one.
    torch.set_num_threads(1)
    target = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="sdpa"
    )
    tokenizer = AutoTokenizer.from_pretrained(model)
    lessons = gather_lessons(target, tokenizer, Path(prompts).read_text().splitlines())
    vocabulary = choose_vocabulary(lessons)
    config = derive_config(target.config)
    head = Head(config)
    if (learnt := train(head, lessons, vocabulary)) < 0.95:
        sys.exit(f"The head learnt only {learnt:.0%} of the answers; raise EPOCHS.")
    # vLLM adds d2t to a draft's id to get the target's.
    offsets = vocabulary - torch.arange(len(vocabulary))
    save_file({**head.state_dict(), "d2t": offsets}, Path(folder, "model.safetensors"))
    config.save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
