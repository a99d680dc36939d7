"""An agent that answers word problems with a calculator. It knows nothing of Rollmesh."""

import json
import operator
import re

import openai

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
SYSTEM = "Use the calculator, and then answer with its result."
CALCULATE = {
    "name": "calculate",
    "description": "Adds, subtracts or multiplies two whole numbers.",
    "parameters": {
        "type": "object",
        "properties": {"expression": {"type": "string", "pattern": r"^\d{1,3} [-+*] \d{1,3}$"}},
        "required": ["expression"],
    },
    "strict": True,
}


def calculate(expression: str) -> int:
    left, sign, right = expression.split()
    return OPERATORS[sign](int(left), int(right))


async def run(question: str, answer: int, base_url: str, api_key: str, model: str) -> dict:
    """Gives half of the reward for the right calculation, and half for the right answer."""
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    options = {"model": model, "tools": [{"type": "function", "function": CALCULATE}]}
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        # So small a model would never call a tool by itself, so the first turn must be a call.
        response = await client.chat.completions.create(
            messages=messages, tool_choice="required", parallel_tool_calls=False, **options
        )
        turn = response.choices[0].message
        if not turn.tool_calls:  # it was cut off
            return {"reward": 0, "right_answer": False}
        (call,) = turn.tool_calls
        result = calculate(**json.loads(call.function.arguments))
        messages += [turn, {"role": "tool", "tool_call_id": call.id, "content": str(result)}]
        response = await client.chat.completions.create(messages=messages, max_tokens=16, **options)
    is_right = re.findall(r"\d+", response.choices[0].message.content or "")[-1:] == [str(answer)]
    return {"reward": ((result == answer) + is_right) / 2, "right_answer": is_right}
