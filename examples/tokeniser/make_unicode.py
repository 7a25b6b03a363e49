"""Prints unicode.lua. Needs unicodedata2 16, whose version of Unicode is that of Hugging Face's tokenizers."""

import itertools
import sys
import textwrap

import unicodedata2 as unicodedata


def class_of(code):
    category = unicodedata.category(chr(code))
    return "spaces" if code == 0x85 else {"L": "letters", "N": "numbers", "Z": "spaces"}.get(category[0])


ranges = {"letters": [], "numbers": [], "spaces": []}
for name, run in itertools.groupby(range(128, sys.maxunicode + 1), class_of):
    if name:
        codes = list(run)
        ranges[name].append(f"{codes[0]:x}-{codes[-1]:x}")

print(f"-- The classes of characters past ASCII in Unicode {unicodedata.unidata_version}. Written by make_unicode.py.")
print("return {")
for name, texts in ranges.items():
    print(f"  {name} = [[\n{textwrap.fill(' '.join(texts), 120, break_on_hyphens=False)}\n]],")
print("}")
