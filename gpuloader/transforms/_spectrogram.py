"""`Spectrogram`."""

from gpuloader.transforms._spectral import SpectralOp


class Spectrogram(SpectralOp):
    """Adds the linear spectrogram that a recipe's mel filters would take, and its lengths. VITS trains on that.

    The result is float32, padded on the right, with `n_fft // 2 + 1` bins: `[B, T, bins]` for Kaldi's and Lhotse's
    recipes, and else `[B, bins, T]`. It is a magnitude or a power as the recipe has it, with no logarithm.

    Args:
        recipe: The name of one of `LogMel`'s recipes.
        sample_rate: The sample rate of the waveforms, whose values run from -1 to 1.
        field: The name or position of the waveforms.
        out: The name of the spectrogram.
        pad_value: What the spectrogram's padding holds.
        sizes: Any of `n_fft`, `win_length` and `hop_length`, in place of the recipe's.
    """

    def __init__(
        self,
        recipe: str,
        *,
        sample_rate: int,
        field: str | int = "audio",
        out: str = "spec",
        pad_value: float = 0.0,
        **sizes: int,
    ) -> None:
        super().__init__(field, out, pad_value, recipe, sample_rate, sizes, False)
