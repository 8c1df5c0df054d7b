"""Telling the kind of a file from the end of its name."""


def _suffixes(names: str) -> tuple[str, ...]:
    return tuple(f".{name}" for name in names.split())


_ARRAYS = _suffixes("npy npz pt pth")
_OTHER_ARRAYS = _suffixes("safetensors h5 hdf5 mat pkl pickle ckpt npy.gz npz.gz pt.gz pth.gz")
_AUDIO = _suffixes(
    "wav wave wavex bwf rf64 w64 flac mp3 mp2 ogg oga opus sph nist wv1 wv2 aif aiff aifc au snd caf "
    "avr htk ircam sf mat4 mat5 mpc2k paf pvf sds svx 8svx voc wve xi"
)
_COMMON_OTHER_AUDIO = _suffixes("m4a aac wma")
_OTHER_AUDIO = _COMMON_OTHER_AUDIO + _suffixes(
    "m4b alac webm weba mka mkv mp4 mov avi wmv flv 3gp 3ga amr awb ac3 eac3 dts ape wv tta shn spx mpc ra rm dsf dff "
    "sd2 pcm raw gsm vox ulaw alaw g722 g729 wav.gz flac.gz sph.gz"
)
_PARQUET = _suffixes("parquet parq pq")
_TARS = _suffixes("tar tar.gz tgz")
_LONGEST = 12


def _ends_in(text: str, suffixes: tuple[str, ...]) -> bool:
    return text[-_LONGEST:].lower().endswith(suffixes)


def is_array_file(text: str) -> bool:
    return _ends_in(text, _ARRAYS)


def is_other_array_file(text: str) -> bool:
    """Tell whether the file holds arrays in a format that is not read."""
    return _ends_in(text, _OTHER_ARRAYS)


def is_audio_file(text: str) -> bool:
    """Tell whether a cell names a recording. A few other formats count, so that an error says how to convert."""
    return _ends_in(text, _AUDIO) or _ends_in(text, _COMMON_OTHER_AUDIO)


def is_other_audio_file(text: str) -> bool:
    """Tell whether the file holds sound in a format that libsndfile does not decode."""
    return _ends_in(text, _OTHER_AUDIO)


def holds_sound(text: str) -> bool:
    return _ends_in(text, _AUDIO) or is_other_audio_file(text)


def is_parquet_file(text: str) -> bool:
    return _ends_in(text, _PARQUET)


def is_tar_file(text: str) -> bool:
    return _ends_in(text, _TARS)
