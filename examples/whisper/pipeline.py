"""Speech to text with Whisper, as an encoder stage and a decoder stage.

rollmesh serve examples/whisper/pipeline.py:whisper --stages encoder=1,decoder=2
"""

import base64
import io

import av
import numpy
import torch
import transformers

import rollmesh

MODEL = "openai/whisper-tiny"
RATE = 16_000
SECONDS = 30  # Whisper's encoder takes at most this much audio


def load(part, dtype):
    """Loads the encoder or the decoder.

    The file is memory-mapped, so the other part is not read.
    """
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL, dtype="auto")
    return getattr(model.model, part).to(dtype), model.generation_config


class Encoder(rollmesh.Stage):
    batch = 4

    def load(self, device, dtype):
        self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(MODEL)
        self.encoder = load("encoder", dtype)[0].to(device)

    def step(self, requests):
        sounds = [request.inputs["samples"].cpu().numpy() for request in requests]
        features = self.extractor(sounds, sampling_rate=RATE, return_tensors="pt").input_features
        states = self.encoder(features.to(self.encoder.device, self.encoder.dtype))[0]
        for request, state in zip(requests, states, strict=True):
            request.finish(encoder_states=state[None])


class Decoder(rollmesh.Stage):
    """Decodes greedily, one token per step, so that a request can be cancelled at any token."""

    batch = 4

    def load(self, device, dtype):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        decoder, self.settings = load("decoder", dtype)
        self.decoder = decoder.to(device)

    def step(self, requests):
        for request in requests:
            ids, cache = request.state or (self.begin(request.inputs["language"]), None)
            output = self.decoder(
                torch.tensor([ids[-1:] if cache else ids], device=self.decoder.device),
                encoder_hidden_states=request.inputs["encoder_states"],
                past_key_values=cache,
                use_cache=True,
            )
            logits = self.decoder.embed_tokens.weight @ output.last_hidden_state[0, -1]
            logits[self.settings.suppress_tokens] = -torch.inf
            if cache is None:
                logits[self.settings.begin_suppress_tokens] = -torch.inf
            ids.append(int(logits.argmax()))
            request.state = ids, output.past_key_values
            text = self.tokenizer.decode(ids, skip_special_tokens=True)
            request.report({"text": text})
            if ids[-1] == self.settings.eos_token_id or len(ids) == self.settings.max_length:
                request.finish(text=text)

    def begin(self, language):
        settings = self.settings
        if f"<|{language}|>" not in settings.lang_to_id:
            raise rollmesh.InputError("`language` must be a code that Whisper knows, such as en.")
        return [
            settings.decoder_start_token_id,
            settings.lang_to_id[f"<|{language}|>"],
            settings.task_to_id["transcribe"],
            settings.no_timestamps_token_id,
        ]


def prepare(fields):
    """Decodes a request like {"audio": a WAV file in base64, "language": "en"} into samples."""
    resampler = av.AudioResampler("flt", "mono", RATE)
    pieces, length = [], 0
    try:
        with av.open(io.BytesIO(base64.b64decode(fields["audio"])), format="wav") as file:
            for frame in file.decode(audio=0):
                pieces += resampler.resample(frame)
                if (length := length + frame.samples / frame.rate) > SECONDS:
                    raise rollmesh.InputError(f"`audio` lasts over {SECONDS} s. Cut it up.")
        samples = numpy.concatenate(
            [each.to_ndarray()[0] for each in pieces + resampler.resample(None)]
        )
    except (KeyError, TypeError, ValueError, av.FFmpegError):
        raise rollmesh.InputError("`audio` must be a WAV file, in base64.") from None
    return {"samples": torch.from_numpy(samples), "language": fields.get("language", "en")}


def whisper():
    return rollmesh.Pipeline({"encoder": Encoder(), "decoder": Decoder()}, prepare)
