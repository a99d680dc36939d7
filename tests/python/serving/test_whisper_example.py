"""The Whisper pipeline in examples/, against transformers."""

import base64
import io
import wave

import numpy
import torch
import transformers

from locations import REPOSITORY, SUPPORT
from servers import serving


def test_the_whisper_example_transcribes_as_transformers_does():
    # "The quick brown fox jumps over the lazy dog", synthesised by Piper's en_US-ljspeech-medium
    # voice. Its rate is 11,025 Hz, so the example has to resample it.
    spoken = (SUPPORT / "speech.wav").read_bytes()
    with serving(f"{REPOSITORY}/examples/whisper/pipeline.py:whisper") as server:
        text = server.result(server.submit(audio=base64.b64encode(spoken).decode())).json()["text"]
    with wave.open(io.BytesIO(spoken)) as file:
        sound = torch.tensor(numpy.frombuffer(file.readframes(10**7), numpy.int16) / 2**15)
        size = len(sound) * 16_000 // file.getframerate()
    sound = torch.fft.irfft(torch.fft.rfft(sound), size) * size / len(sound)
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    ids = model.generate(
        **processor(sound.numpy(), sampling_rate=16_000, return_tensors="pt"),
        language="en",
        task="transcribe",
    )
    assert text == processor.decode(ids[0], skip_special_tokens=True)
    assert "brown fox" in text
