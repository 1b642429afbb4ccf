"""A vLLM plug-in, `--load-format toy`, that makes a Llama's weights on the GPU.

Random weights would accept no drafts, so these are built to recite. Every token stands for a place
in a cycle of words, and the target answers with the word at the next place. A draft does the same,
but is wrong at some places. So acceptance is made up, and is the same for any client that sends the
same prompts. The other weights are noise, which is too faint to change a word and takes as long to
read as any.

Layers share one copy of each matrix. That copy is far larger than the GPU's cache, so a step reads
as many bytes as with separate weights, and several servers fit on one GPU.
"""

import json
from pathlib import Path

import torch

WORD_LOGIT, JSON_LOGIT, NOISE = 30.0, 10.0, 0.01
SELF_ATTENTION = 2.2
"""The size of a head's keys. A token then outweighs thousands of others in its own attention."""


class Weights:
    """The named tensors of the model in `folder`, as a checkpoint would hold them."""

    def __init__(self, folder, device):
        self.config = json.loads((folder / "config.json").read_text())
        self.recital = json.loads((folder / "recital.json").read_text())
        self.device, self.hidden = device, self.config["hidden_size"]
        self.head_size = self.config["head_dim"]
        self.kv_size = self.config["num_key_value_heads"] * self.head_size
        self.places = torch.arange(len(self.recital["next"]), device=device)

    def __iter__(self):
        is_head = "draft_vocab_size" in self.config
        root, width = "" if is_head else "model.", self.config["intermediate_size"]
        yield from self._list_head() if is_head else self._list_model()
        yield f"{root}layers.0.mlp.gate_proj.weight", self._draw(width, self.hidden)
        yield f"{root}layers.0.mlp.up_proj.weight", self._draw(width, self.hidden)
        yield f"{root}layers.0.mlp.down_proj.weight", self._draw(self.hidden, width, NOISE)
        for layer in range(self.config["num_hidden_layers"]):
            for norm in ("input_layernorm", "post_attention_layernorm"):
                yield f"{root}layers.{layer}.{norm}.weight", self._fill(1, self.hidden)
        yield f"{root}norm.weight", self._fill(1, self.hidden)
        output = self._fill(0, self.config["vocab_size"], self.hidden)
        output[self.recital["json"], : len(self.places)] = JSON_LOGIT / self.hidden**0.5
        output[self.recital["next"], self.places] = WORD_LOGIT / self.hidden**0.5
        yield "lm_head.weight", output

    def _list_model(self):
        tokens = torch.arange(self.config["vocab_size"], device=self.device)
        embedding = self._fill(0, len(tokens), self.hidden)
        embedding[tokens, self.recital["place"]] = self.hidden**0.5
        yield "model.embed_tokens.weight", embedding
        yield "model.layers.0.self_attn.q_proj.weight", self._draw(self.hidden, self.hidden)
        yield "model.layers.0.self_attn.k_proj.weight", self._draw(self.kv_size, self.hidden)
        yield "model.layers.0.self_attn.v_proj.weight", self._draw(self.kv_size, self.hidden)
        yield "model.layers.0.self_attn.o_proj.weight", self._draw(self.hidden, self.hidden, NOISE)

    def _list_head(self):
        """A head sees its newest token only through attention, so it attends to that token."""
        hidden, places, size = self.hidden, self.places, self.head_size
        queries_a_key = hidden // self.kv_size
        key = self._draw(self.kv_size, 2 * hidden, SELF_ATTENTION)
        key[:, hidden:] = 0
        query = key.view(-1, size, 2 * hidden).repeat_interleave(queries_a_key, 0).flatten(0, 1)
        value, output = self._fill(0, self.kv_size, 2 * hidden), self._fill(0, hidden, hidden)
        value[places, places] = 1
        output[places, places // size * queries_a_key * size + places % size] = 1
        for name, weight in zip("qkvo", (query, key, value, output), strict=True):
            yield f"layers.0.self_attn.{name}_proj.weight", weight
        yield "fc.weight", self._draw(hidden, 3 * hidden)
        yield "layers.0.hidden_norm.weight", self._fill(NOISE, hidden)

    def _fill(self, value, *shape):
        return torch.full(shape, value, dtype=torch.bfloat16, device=self.device)

    def _draw(self, rows, columns, scale=1.0):
        generator = torch.Generator(self.device).manual_seed(rows + columns)
        return self._fill(0, rows, columns).normal_(0, scale / columns**0.5, generator=generator)


def register():
    """Add the load format. vLLM calls this in each of its processes."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    @register_model_loader("toy")
    class ToyLoader(BaseModelLoader):
        def download_model(self, model_config):
            pass

        def load_weights(self, model, model_config):
            device = next(model.parameters()).device
            model.load_weights(iter(Weights(Path(model_config.model), device)))

        def load_model(self, *args, **options):
            first = {}

            def share(module, name, weight):
                matrix = getattr(module, "prefix", "").rpartition(".")[2]
                if name == "weight" and weight is not None and matrix.endswith("_proj"):
                    weight.data = first.setdefault((matrix, weight.shape), weight.data)

            with torch.nn.modules.module.register_module_parameter_registration_hook(share):
                model = super().load_model(*args, **options)
            torch.cuda.empty_cache()
            return model
