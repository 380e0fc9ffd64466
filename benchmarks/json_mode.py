"""Checks that at temperature 0 a prompt that gets a JSON object freely gets the same one in JSON mode."""

import argparse
import json
import sys
from itertools import product

from hotset import LLM

TASKS = [
    "Extract (keys: city, country): I live in Lyon, France.",
    "Extract (keys: name, age): Maria is 34 years old.",
    "Extract (keys: item, price): The lamp costs 19.99 dollars.",
    "Extract (keys: date, place): We meet on 2024-03-05 in Oslo.",
    'Give the range "lines 10 to 20" (keys: start_line, end_line).',
    "Give the sentiment (key: sentiment) of: I loved this film.",
    "List the three primary colours (key: colours).",
    "Translate 'thank you' (keys: german, japanese).",
    "Is 7 a prime number? (keys: number, is_prime)",
    "Give the capital of Peru (key: capital).",
    "Describe the point x=-1.5, y=2 (a key point, with keys x and y inside).",
    "Extract (keys: drive, folder): The file is in C:\\Users.",
    'Extract (keys: speaker, quote): Tom said "go home".',
    "Extract (keys: name, email, phone; null if unknown): Ann, ann@example.org.",
    "Give the charge of an electron in coulombs (key: charge).",
    "Split the name José Müller (keys: first, last).",
    "Count the words in 'one two three' (key: count).",
    "Give the symbol and atomic number of gold (keys: symbol, number).",
    "Sort 3, 1, 2 (key: sorted).",
    "Extract (keys: host, port): Connect to localhost:8080.",
]
FORMS = [
    "Answer as JSON. {}",
    "{} Reply with one JSON object and nothing else.",
    "{} Output raw JSON only, with no code block.",
    "You are an API that returns JSON on one line. {}",
    "JSON only. {}",
]


def answer(llm, prompt, **request):
    text = llm.chat([{"role": "user", "content": prompt}], temperature=0, max_tokens=64, **request).text
    try:
        return json.loads(text)
    except ValueError:
        return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--count", type=int, default=60, help="prompts to compare")
    parser.add_argument("--pool-workers", type=int)
    arguments = parser.parse_args()
    compared = same = 0
    with LLM(arguments.model, pool_workers=arguments.pool_workers, pool_affinity="none") as llm:
        for form, task in product(FORMS, TASKS):
            prompt = form.format(task)
            free = answer(llm, prompt)
            if not isinstance(free, dict):
                continue
            held = answer(llm, prompt, schema={"type": "object"})
            compared += 1
            same += held == free
            print("same" if held == free else f"DIFFERENT, freely {free}:", held, flush=True)
            if compared == arguments.count:
                break
    print(f"{same} of {compared} prompts gave the same value in JSON mode")
    return same < arguments.count


if __name__ == "__main__":
    sys.exit(main())
