"""An agent that uses the tool `add`, written with the OpenAI Agents SDK."""

import agents
import openai

from client_agents import score

agents.set_tracing_disabled(True)


@agents.function_tool(strict_mode=False)
def add(a: int) -> int:
    """Adds one."""
    return a + 1


async def run(a, base_url, api_key, model, api):
    kind = agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    agent = agents.Agent(name="adder", model=kind(model, client), tools=[add])
    return score((await agents.Runner.run(agent, str(a))).final_output)
