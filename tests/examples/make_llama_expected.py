"""Prints llama_expected.json: what transformers and tokenizers make of tiny Llamas, and of a real one, in f32.

Takes the Hugging Face folder of HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import json
import sys

import tokenizers
import torch
import transformers
from make_gpt2_expected import PROMPTS
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import pre_tokenizers as cut
from transformers.utils.chat_template_utils import render_jinja_template

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEXTS = [
    "THEY'REd it'Sa he'ſo we'LLs (the)\tthe\u00a0the\nthe",
    "1234567 ½²3   12 a1!!\r\n\r\n  \n  the \u2003\n  ",
    "<s>the<s><e>x<e> <end>e><e <en\x04d the<s",
    "aaaaa thethe zebra é🍕日本",
    "",
]
VOCABULARY = 320
SIZES = {"model_type": "llama", "vocab_size": VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 600}
CONFIGS = {
    "grouped": {
        "hidden_size": 48, "intermediate_size": 40, "num_attention_heads": 6, "num_key_value_heads": 2,
        "tie_word_embeddings": True, "rope_theta": 1000, "rope_scaling": None, "rms_norm_eps": 0.01, "eos_token_id": 1,
    },
    "llama3": {
        "hidden_size": 24, "intermediate_size": 56, "num_attention_heads": 2, "head_dim": 16, "rope_theta": 500.0,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "linear": {
        "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0},
    },
}  # fmt: skip
LENGTHS = [1, 7, 8, 9, 10, 515, 516]  # of the texts after which some logits are kept

MESSAGES = [
    {"role": "system", "content": " Be brief.\u2003\n"},
    {"role": "user", "content": "é {{ the }}"},
    {"role": "assistant", "content": ""},
    {"role": "user", "content": "the end"},
]
TEMPLATES = [
    "{{ bos_token }}{% for m in messages %}{{ m['content'] + eos_token }}{% endfor %}<s>",
    """{{- bos_token }}
{%- if not day is defined and strftime_now is defined %}
    {%- set day = strftime_now("%%") %}
{%- endif %}
{#- A comment, with %} in it. #}
{%- if messages[0]['role'] == 'system' %}
    {%- set system = messages[0]['content']|trim %}
    {%- set messages = messages[1:] %}
{%- else %}
    {%- set system = "none" %}
{%- endif %}
{{- "[" + day + '\\n\\'}}' + system + "]" -}}

{% if tools is not none %}{% for a, b in tools | items %}{{ b | tojson(indent=4) }}{% endfor %}{% endif %}
{% for m in messages %}
  {% if not (m.role == 'tool' or 'calls' in m) and m.content %}
 {{ loop.index0 ~ '/' ~ loop.length }} {{ m.content.strip() }}{{ ',' if not loop.last else '.' }}
  {% elif m.role not in ['user', 'tool'] %}
    {% set system = 'hidden' %}
    {{ system }} {{ m.get('name', 'nobody') }}{{ m.name }}
  {% else %}{{ raise_exception('no') }}{% endif %}
{% endfor %}
  {# gone #}
{{ system }}
""",
    "{{ messages|length - 1 }} {{ messages[-1].content|length }} {{ messages[:-1]|length % 2 != 0 }} {{ none }} "
    "{{ '' or 0 or 'x' }} {{ 1 and [] == [] }} {{ not 1 > 2 }} {{ 'he' in 'the' }} {{ messages[0] is mapping }}"
    "{{ messages is mapping }} {{ 'a' is string }} {{ 1 is iterable }} {{ x is undefined }} {{ messages[9] }}|\r\n"
    "  {%+ if 2 <= 2 -%}  a  {%- endif %} {{ (1 + 2)|string + '' }}",
]


def tokeniser_cases():
    """One vocabulary, whose merges cross every kind of cut, under each kind of settings."""
    tokeniser = Tokenizer(models.BPE())
    tokeniser.pre_tokenizer, tokeniser.decoder = cut.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    alphabet = sorted(set(cut.ByteLevel.alphabet()) - {"\u0104"})  # byte 4 is missing, as in SmolLM2
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 4, special_tokens=["<s>", "<e>"], initial_alphabet=alphabet, show_progress=False
    )
    tokeniser.train_from_iterator([TEXTS[0], TEXTS[1], "aaaaa thethe"], trainer)
    file = json.loads(tokeniser.to_str())
    file["model"]["vocab"]["Ġzebra"] = len(file["model"]["vocab"])  # which no merge makes
    tokeniser = Tokenizer.from_str(json.dumps(file))
    tokeniser.add_tokens([AddedToken(text, normalized=text == " <e") for text in ["<e>x", "<end>", " <e"]])
    start = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    llama3 = [cut.Split(Regex(LLAMA3_WORDS), "isolated"), cut.ByteLevel(False, use_regex=False)]
    base, cases = json.loads(tokeniser.to_str()), {}
    for name, steps in {
        "digits": [cut.Digits(True), cut.ByteLevel(False)],
        "numbers": [cut.Digits(False), cut.ByteLevel(True, use_regex=False)],
        "llama3": llama3,
    }.items():
        tokeniser.pre_tokenizer = cut.Sequence(steps)
        if name == "llama3":
            tokeniser.model.ignore_merges = True
            tokeniser.post_processor = processors.Sequence([processors.ByteLevel(), start])
        file = json.loads(tokeniser.to_str())
        settings = file | {"model": file["model"] | {"vocab": "VOCAB", "merges": "MERGES"}}
        cases[name] = {"file": text_of(settings), "ids": [tokeniser.encode(text).ids for text in TEXTS]}
    words = [[text[first:stop] for _, (first, stop) in llama3[0].pre_tokenize_str(text)] for text in TEXTS]
    model = {key: text_of(base["model"][key]) for key in ("vocab", "merges")}
    return {"texts": TEXTS, "llama3_words": words, **model, "cases": cases}, tokeniser


def tiny_model(settings):
    """The spec makes the same weights. bf16 holds them exactly."""
    config = SIZES | settings
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(json.loads(text_of(config)))).eval()
    state, shapes = 1, []
    for name, parameter in model.named_parameters():
        values = []
        for _ in range(parameter.numel()):
            state = state * 48271 % 2147483647
            values.append((parameter.dim() == 1) + (state % 65 - 32) / 128)
        parameter.copy_(torch.tensor(values).view(parameter.shape))
        shapes.append([name, *parameter.shape])
    logits = model(torch.tensor([[i * i % VOCABULARY for i in range(1, max(LENGTHS) + 1)]])).logits[0, :, ::20]
    kept = {length: [round(x, 5) for x in logits[length - 1].tolist()] for length in LENGTHS}
    return {"config": text_of(config), "tensors": shapes, "logits": kept}, model


def greedy(model, ids, count):
    sequel = []
    for _ in range(count):
        sequel.append(model(torch.tensor([ids + sequel]), logits_to_keep=1).logits[0, -1].argmax().item())
    return sequel


def render(template, messages):
    variables = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "<e>"}
    return render_jinja_template([messages], chat_template=template, **variables)[0][0]


def tiny_chat(model, tokeniser):
    """The ids of the replies to two lines, and of the sequel of a plain text."""
    messages, replies = [{"role": "system", "content": "the"}], []
    for line in "aaa 12", "the zebra":
        messages.append({"role": "user", "content": line})
        replies.append(greedy(model, tokeniser.encode(render(TEMPLATES[0], messages), add_special_tokens=False).ids, 5))
        messages.append({"role": "assistant", "content": tokeniser.decode(replies[-1], False).replace("\ufffd", "")})
    return {"replies": replies, "sequel": greedy(model, tokeniser.encode("the zebra").ids, 5)}


def real_cases(folder):
    # Version 5's AutoTokenizer puts GPT-2's pre-tokeniser in place of the one in tokenizer.json.
    tokeniser = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    for prompt in PROMPTS:
        messages = [{"role": "user", "content": prompt}]
        text = tokeniser.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids = tokeniser(text, add_special_tokens=False).input_ids
        yield {"prompt": prompt, "ids": ids, "greedy": greedy(model, ids, 32)}


def text_of(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def laid_out(value, indent=""):
    """A line for each member of an object, and for each object in a list."""
    inner = indent + " "
    if isinstance(value, dict):
        return "{" + ",".join(f'\n{inner}"{key}": {laid_out(item, inner)}' for key, item in value.items()) + "}"
    if isinstance(value, list) and isinstance(value[0], dict):
        return "[" + ",".join(f"\n{inner}{text_of(item)}" for item in value) + "]"
    return text_of(value)


torch.set_grad_enabled(False)
tokeniser_results, llama3_tokeniser = tokeniser_cases()
tiny = {name: tiny_model(settings) for name, settings in CONFIGS.items()}
results = {
    "versions": f"transformers {transformers.__version__}, tokenizers {tokenizers.__version__}",
    "tokeniser": tokeniser_results,
    "models": {name: case for name, (case, _) in tiny.items()},
    "messages": MESSAGES,
    "templates": [{"source": t, "texts": [render(t, MESSAGES), render(t, MESSAGES[1:])]} for t in TEMPLATES],
    "chat": tiny_chat(tiny["llama3"][1], llama3_tokeniser),
    "real": list(real_cases(sys.argv[1])),
}
print(laid_out(results))
