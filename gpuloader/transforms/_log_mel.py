"""`LogMel`."""

from gpuloader.transforms._spectral import SpectralOp


class LogMel(SpectralOp):
    """Adds a log-mel spectrogram and its lengths. Each utterance's frames equal those of that utterance alone.

    The result is float32, padded on the right: `[B, T, n_mels]` for Kaldi's and Lhotse's recipes, and else
    `[B, n_mels, T]`. Whisper's always has the 3,000 frames that the model takes, with true lengths beside them.

    Args:
        recipe: `"tacotron2"`, `"hifigan"`, `"vits"`, `"vocos"`, `"whisper"`, `"kaldi"`, `"lhotse"` or `"nemo"`.
        sample_rate: The sample rate of the waveforms, whose values run from -1 to 1.
        field: The name or position of the waveforms.
        out: The name of the spectrogram.
        pad_value: What the spectrogram's padding holds. Whisper's holds the features of silence instead.
        mask: Whether to add `<out>_mask`, which is true on the real frames, or a name for that mask.
        sizes: Any of `n_fft`, `win_length`, `hop_length`, `n_mels`, `f_min` and `f_max`, in place of the recipe's.
    """

    def __init__(
        self,
        recipe: str,
        *,
        sample_rate: int,
        field: str | int = "audio",
        out: str = "mel",
        pad_value: float = 0.0,
        mask: bool | str = False,
        **sizes: float | None,
    ) -> None:
        super().__init__(field, out, pad_value, recipe, sample_rate, sizes)
        is_name = isinstance(mask, str) and mask not in ("", out, f"{out}_lengths")
        self._require(is_name or isinstance(mask, bool), "mask", "True, False or a name of its own", mask)
        self._mask = f"{out}_mask" if mask is True else mask or None
