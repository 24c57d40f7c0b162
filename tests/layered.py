"""Models whose layers differ, for the tests of analysis and panels."""

import torch.nn.functional as F

import neurobench as nb


class GatedLinearAttention(nb.Attention):
    """Its `memory` has heads × head_dim² values, and its `forget` one for each head."""

    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.qkv = self.linear(shape.d_model, 3 * shape.d_model)
        self.gate = self.linear(shape.d_model, shape.n_heads)
        self.output = self.linear(shape.d_model, shape.d_model)

    def forward(self, x, state, span):
        q, k, v = self.qkv(x).unflatten(2, (3, self.shape.n_heads, -1)).unbind(2)
        forget = self.signal("forget", F.sigmoid(self.gate(x) + 2), ("batch", "time", "head"))
        memory, state = self.recur(forget[..., None, None], k[..., :, None] * v[..., None, :], state, span)
        return self.output((q[..., None] * memory).sum(3).flatten(2)), state


def train(tiny, folder, attention="softmax", bank="selective", **settings):
    """A run of four layers."""
    nb.register_attention("mine")(GatedLinearAttention)
    layers = {"model.attention": attention, "model.bank": bank, "model.n_layers": 4, "train.steps": 4}
    return nb.train(tiny.override(layers | settings), folder, progress=False)
