"""The routes that take a body. An entry here is served, counted in the metrics and described."""

from baton_runtime.api.chat import plan_chat
from baton_runtime.api.completions import plan_completion
from baton_runtime.api.embeddings import EmbeddingRequest, plan_embeddings
from baton_runtime.api.replies import Endpoint
from baton_runtime.api.requests import ChatRequest, CompletionRequest
from baton_runtime.api.responses import plan_response
from baton_runtime.api.responses_request import ResponseRequest
from baton_runtime.api.tokens import DetokenizeRequest, TokenizeRequest, plan_detokenize, plan_tokenize

ENDPOINTS = {
    "/v1/chat/completions": Endpoint("Answer a chat", ChatRequest, plan_chat),
    "/v1/completions": Endpoint("Continue or score texts", CompletionRequest, plan_completion),
    "/v1/responses": Endpoint("Answer a conversation of items", ResponseRequest, plan_response),
    "/v1/embeddings": Endpoint("Embed texts", EmbeddingRequest, plan_embeddings),
    "/tokenize": Endpoint("Turn a text or a chat into token ids", TokenizeRequest, plan_tokenize),
    "/detokenize": Endpoint("Turn token ids into a text", DetokenizeRequest, plan_detokenize),
}
