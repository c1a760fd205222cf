"""The package's arms, with networks for images."""

from torch import Tensor, nn
from torch.distributions import Distribution

from benchmarks.images import networks
from benchmarks.images.data import Images
from benchmarks.vaes import bernoulli
from scvi_cplmix._nn.arms import Reading
from scvi_cplmix._nn.dense_arms import DenseArms
from scvi_cplmix._nn.layers import ArmBatchNorm
from scvi_cplmix._nn.linear_arms import TypeEncoder

WIDTHS = (256, networks.N_HIDDEN)


class PaperArms(DenseArms):
    """The paper's arms for images: a plain softmax, and Bernoulli pixels."""

    def __init__(self, n_arms: int, images: Images):
        super().__init__(n_arms, images.n_types, images.n_states, images.side**2, WIDTHS)

    def log_types(self, logits: Tensor) -> Tensor:
        """With no sharpening, which the supplement uses only for cells."""
        return logits.log_softmax(-1)

    def likelihood(self, output: Tensor) -> Distribution:
        """Independent pixels."""
        return bernoulli(output)


class ConvolutionalArms(PaperArms):
    """The same, with the baselines' networks and no dropout."""

    def __init__(self, n_arms: int, images: Images):
        super().__init__(n_arms, images)
        n_codes, side = self.n_types + self.n_states, images.side
        self.encoder = nn.Sequential(
            networks.ForEachArm(n_arms, lambda: networks.encoder(side)),
            ArmBatchNorm(n_arms, networks.N_HIDDEN),
        )
        self.decoder = networks.ForEachArm(n_arms, lambda: networks.decoder(n_codes, side))
        self.state_dropout = nn.Identity()


class GuidedArms(ConvolutionalArms):
    """The default recipe's type encoder on an embedding, with state and decoder on pixels."""

    def __init__(self, n_arms: int, images: Images, n_embedded: int):
        super().__init__(n_arms, images)
        self.encoder = self.encoder[0]
        self.type_head = TypeEncoder(n_arms, n_embedded, self.n_types)

    def read(self, type_features: Tensor, state_features: Tensor) -> Reading:
        """q(c|x) from the embedding. The pixels are encoded only if a state is asked for."""
        return Reading(self.type_head(type_features), state_features)

    def state(self, summary: Tensor, c: Tensor) -> Distribution:
        """q(s|c,x). The pixels' error would rule q(c|x), and cut digits by style."""
        return super().state(self.encoder(summary), c.detach())

    def decode(self, c: Tensor, s: Tensor) -> Distribution:
        """p(x|c,s)."""
        return super().decode(c.detach(), s)

    def initialise_types(self, type_features: Tensor, targets: Tensor) -> None:
        """Start the type encoder from each arm's labels."""
        self.type_head.initialise(type_features, targets)
