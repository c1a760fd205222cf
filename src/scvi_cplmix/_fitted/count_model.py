"""The model of counts, and the codes that all later steps read."""

import torch
from scipy import sparse
from torch import Tensor
from torch.distributions import Normal
from torch.nn.functional import normalize, pad

from scvi_cplmix._config import Settings
from scvi_cplmix._data.schema import Schema
from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.projection import Projection, n_components
from scvi_cplmix._nn.count_arms import DECODER_WIDTH, CountArms
from scvi_cplmix._nn.likelihoods import HurdleGamma, NegativeBinomial

SHARPNESS = 20.0
CELLS_PER_DECODING = 256


class CountModel(Projection):
    """Arms that have learned the counts. A cell's code joins its z to what z decodes to.

    Decoding damps the noise in z, and z keeps the rare types that a decoder is slow to learn. All
    arms start from the same components and decode the same genes, so their codes share axes.
    """

    weight: Tensor
    """Of each gene in the encoders' input."""
    to_code: Tensor
    code_origin: Tensor
    """Each arm's map from its programmes to the common axes, and its mean cell there."""
    readout: Tensor
    """From a code to the observed log-normalised expression."""
    least_depth: Tensor
    deepening: Tensor
    """The encoders saw few cells below this depth. Each arm's map to what it then gets wrong."""
    from_code: Tensor
    usual_z: Tensor
    """Each arm's way back from a code to its z."""
    logit_readout: Tensor
    """The slopes of the arms' mean logits on the code."""
    centres: Tensor
    centre_offsets: Tensor
    """Typical codes, and what the cells around each add to the decoded logits."""
    offsets: Tensor
    """Columns of the design by genes: what a batch or covariate adds to the decoded logits."""

    def __init__(self, schema: Schema, settings: Settings):
        n_genes, n_arms = len(schema.genes), settings.n_arms
        super().__init__(n_genes)
        n_latent = n_components(n_genes, schema.n_cells)
        likelihood = NegativeBinomial() if schema.are_counts else HurdleGamma()
        # These priors draw on weak signals that linked cells share, and an encoder would damp them.
        is_linear = schema.has_edges and settings.graph_prior in ("type", "state_pairwise")
        self.arms = CountArms(n_arms, n_genes, n_latent, likelihood, is_linear)
        self.register_buffer("weight", torch.ones(n_genes))
        self.register_buffer("to_code", torch.zeros(n_arms, n_latent + DECODER_WIDTH, n_latent))
        self.register_buffer("code_origin", torch.zeros(n_arms, 1, n_latent))
        self.register_buffer("readout", torch.zeros(n_latent, n_genes))
        self.register_buffer("least_depth", torch.zeros(()))
        self.register_buffer("deepening", torch.zeros(n_arms, 2 * (n_latent + 1), n_latent))
        self.register_buffer("from_code", torch.zeros(n_arms, n_latent, n_latent))
        self.register_buffer("usual_z", torch.zeros(n_arms, 1, n_latent))
        self.register_buffer("logit_readout", torch.zeros(n_latent, n_genes))
        self.register_buffer("centres", torch.zeros(1, n_latent))
        self.register_buffer("centre_offsets", torch.zeros(1, n_genes))
        self.register_buffer("offsets", torch.zeros(len(schema.covariates.kept), n_genes))

    @property
    def n_features(self) -> int:
        """The width of a code."""
        return len(self.readout)

    @torch.no_grad()
    def posterior(self, counts: Tensor, missing: Tensor | None = None) -> Normal:
        """Each arm's q(z|x). `missing` genes are left out, as masked ones were in training."""
        components = self.arms.components * self.weight[:, None]
        if missing is not None:
            energy = self.arms.components.square().sum((0, 2))
            components = components * (energy.sum() / energy[~missing].sum().clamp_min(1e-9))
        side_by_side = components.transpose(0, 1).flatten(1)
        projected = (self.expression(counts, missing) @ side_by_side.to(counts)).cpu()
        projected -= self.mean @ side_by_side
        depth = self.depth(counts, missing).cpu()[:, None]
        by_arm = projected.unflatten(1, (len(components), -1)).transpose(0, 1)
        posterior = self.arms.posterior(by_arm, (depth / self.target).log())
        return Normal(self.deepened(posterior.loc, depth), posterior.scale, validate_args=False)

    def deepened(self, z: Tensor, depth: Tensor) -> Tensor:
        """The arms' `z`, less the bias of cells that are shallower than those that they know."""
        rows = (depth[:, 0] < self.least_depth).nonzero()[:, 0]
        return z.index_add(1, rows, self.shortfall(z[:, rows], depth[rows]) @ self.deepening)

    def shortfall(self, z: Tensor, depth: Tensor) -> Tensor:
        """What `deepening` reads: z and 1, times two powers of the lacking share of depth."""
        lacking = (1 - depth / self.least_depth).clamp_min(0)
        terms = pad(z, (0, 1), value=1)
        return torch.cat([lacking * terms, lacking**2 * terms], -1)

    @torch.no_grad()
    def codes(self, z: Tensor) -> Tensor:
        """Each arm's code of its own `z`."""
        return self.arms.programmes(z) @ self.to_code - self.code_origin

    def features(self, counts: Tensor, missing: Tensor | None = None) -> Tensor:
        """The arms' mean code."""
        return self.codes(self.posterior(counts, missing).loc).mean(0)

    def nearness(self, codes: Tensor) -> Tensor:
        """Each code's shares in the `centres`, by cosine."""
        return (SHARPNESS * normalize(codes, dim=-1) @ normalize(self.centres).T).softmax(-1)

    @torch.no_grad()
    def shares(self, z: Tensor, shift: Tensor | float = 0) -> Tensor:
        """Each arm's share of each gene in a cell, with a `shift` of the logits."""
        return self._shares(z, self.codes(z), shift)

    def decode(self, codes: Tensor, shift: Tensor | float = 0) -> Tensor:
        """:meth:`shares` of cells with these codes, which each arm may have for itself."""
        return self._shares(codes @ self.from_code + self.usual_z, codes, shift)

    def _shares(self, z: Tensor, codes: Tensor, shift: Tensor | float) -> Tensor:
        regional = self.nearness(codes) @ self.centre_offsets
        return self.arms.logits(z).add_(regional).add_(shift).softmax(-1)

    def offsets_of(self, design: sparse.csr_array) -> Tensor:
        """What the batches and covariates of some cells add to their logits."""
        return dense(design, self.offsets.device) @ self.offsets

    def add_levels(self, place: int, n_levels: int) -> None:
        """Make room for batches that training never saw."""
        blank = torch.zeros(n_levels, self.offsets.shape[1])
        self.offsets = torch.cat([self.offsets[:place], blank, self.offsets[place:]])

    def mean_rates(self, features: Tensor) -> Tensor:
        """Zeros. These decoders need no calibration."""
        return torch.zeros_like(self.mean)

    def in_genes(self, change: Tensor) -> Tensor:
        """The change in observed expression that goes with a change in the code."""
        return change @ self.readout.to(change)

    @torch.no_grad()
    def to_expression(self, features: Tensor) -> Tensor:
        """The counts that a code decodes to, log-normalised."""
        shares = [self.decode(part).mean(0) for part in features.split(CELLS_PER_DECODING)]
        return (self.target * torch.cat(shares)).log1p_()
