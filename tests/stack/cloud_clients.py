"""Makes the same calls in two ways, so that a test can compare what a cloud gets from each.

cloud_clients.py CASE direct     on the host, with the cloud's own client and the cloud's ids
cloud_clients.py CASE brokered   in a turn, with the maker's client and the maker's names
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any

CASE, IS_DIRECT = sys.argv[1], sys.argv[2] == "direct"
SAID = [{"role": "user", "content": "héllo ✓"}]
ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/a1b2"


def model(name: str, cloud_id: str) -> str:
    return cloud_id if IS_DIRECT else name


def with_anthropic(client_name: str, name: str, **settings: Any) -> None:
    import anthropic

    client = getattr(anthropic, client_name)(**settings) if IS_DIRECT else anthropic.Anthropic()
    reply = client.messages.create(model=name, max_tokens=50, messages=SAID)
    assert reply.content[0].text == "MOCK_DONE", reply
    betas = ["context-1m-2025-08-07", "effort-2025-11-24"]
    with client.beta.messages.stream(model=name, max_tokens=50, messages=SAID, betas=betas) as stream:
        assert stream.get_final_text() == "MOCK_DONE"
    thinking = {"type": "enabled", "budget_tokens": 2000}
    assert client.messages.count_tokens(model=name, messages=SAID, thinking=thinking).input_tokens == 150


def with_boto3() -> None:
    body = {"max_tokens": 50, "messages": SAID}
    if IS_DIRECT:
        import boto3

        text = json.dumps({**body, "anthropic_version": "bedrock-2023-05-31"})
        reply = boto3.client("bedrock-runtime").invoke_model_with_response_stream(modelId=ARN, body=text)
        events = [json.loads(event["chunk"]["bytes"]) for event in reply["body"]]
    else:
        import anthropic

        client: Any = anthropic.Anthropic(default_headers={"anthropic-version": "2023-06-01"})
        events = [event.model_dump() for event in client.messages.create(model=ARN, stream=True, **body)]
    assert "".join(event.get("delta", {}).get("text", "") for event in events) == "MOCK_DONE", events


def with_openai(client_name: str, name: str, embedder: str | None) -> None:
    import openai

    client = getattr(openai, client_name)()
    assert client.chat.completions.create(model=name, messages=SAID).choices[0].message.content == "MOCK_DONE"
    assert "DONE" in str(list(client.responses.create(model=name, input="hi", stream=True, store=False)))
    if embedder:
        assert client.embeddings.create(model=embedder, input=["a", "b"]).data[1].embedding == [0.5, -0.25]


def with_gemini() -> None:
    from google import genai
    from google.oauth2.credentials import Credentials

    client: Any
    if IS_DIRECT:
        credentials: Any = Credentials
        client = genai.Client(
            vertexai=True,
            project=os.environ["ANTHROPIC_VERTEX_PROJECT_ID"],
            location=os.environ["CLOUD_ML_REGION"],
            credentials=credentials(os.environ["CLOUDSDK_AUTH_ACCESS_TOKEN"]),
            http_options={"base_url": os.environ["GOOGLE_VERTEX_BASE_URL"]},
        )
    else:
        client = genai.Client()
    models, name = client.models, "gemini-3.8-flash"
    assert models.generate_content(model=name, contents="hi").text == "MOCK_DONE"
    assert "".join(part.text or "" for part in models.generate_content_stream(model=name, contents="hi")) == "MOCK_DONE"
    assert models.count_tokens(model=name, contents="hi").total_tokens == 150
    config = {"task_type": "RETRIEVAL_QUERY", "output_dimensionality": 2}
    for embedder in ("gemini-embedding-001", "text-embedding-005"):
        assert models.embed_content(model=embedder, contents=["a", "b"], config=config).embeddings[1].values[0] == 0.5


def main() -> None:
    if CASE == "bedrock":
        with_anthropic("AnthropicBedrock", model("claude-opus-5-5", "eu.anthropic.claude-opus-5-5"))
        with_boto3()
    elif CASE == "mantle":
        with_anthropic("AnthropicBedrockMantle", model("claude-opus-5-5", "anthropic.claude-opus-5-5"))
        with_openai(model("OpenAI", "BedrockOpenAI"), model("gpt-6.1-sol", "openai.gpt-6.1-sol"), None)
    elif CASE == "vertex":
        name = model("claude-haiku-4-5-20251001", "claude-haiku-4-5@20251001")
        with_anthropic("AnthropicVertex", name, access_token=os.environ.get("CLOUDSDK_AUTH_ACCESS_TOKEN"))
        with_gemini()
    else:
        with_anthropic("AnthropicFoundry", "claude-opus-5-5")
        # A program that was written for Azure works in a turn too.
        for client_name in (model("OpenAI", "AzureOpenAI"), "AzureOpenAI"):
            with_openai(client_name, model("gpt-6.1-sol", "prod-coder"), "text-embedding-3-small")


if __name__ == "__main__":
    main()
