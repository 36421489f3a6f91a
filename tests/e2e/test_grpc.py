"""The gRPC API, from a client that knows nothing but what reflection tells it."""

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

GENERATE = "bulkhead.v1.InferenceService.Generate"


@pytest.fixture
def call(smol):
    with grpc.insecure_channel(f"127.0.0.1:{smol.grpc_port}") as channel:
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))

        def call(name, timeout=None, **fields):
            service, _, name = name.rpartition(".")
            method = pool.FindServiceByName(service).methods_by_name[name]
            request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
            stub = channel.unary_stream(f"/{service}/{name}", request.SerializeToString, response.FromString)
            return stub(request(**fields), timeout=timeout)

        yield call


def test_generate_streams_what_http_does(smol, call):
    request = {"prompt": "Once upon a time", "max_tokens": 12, "logprobs": 1, "ignore_eos": True}
    admitted, *responses = call(GENERATE, **request)
    expected = smol.answer({**request, "seed": admitted.seed})
    assert "".join(response.text for response in responses) == expected.text
    assert [token.id for response in responses for token in response.tokens] == expected.token_ids
    assert (responses[-1].usage.prompt_tokens, responses[-1].usage.completion_tokens) == (4, 12)


def test_a_stream_resumes_from_any_token(call):
    request = {"prompt": "1, 2, 3, 4,", "stop": ["6, 7"], "sampling": {"temperature": 0}}

    def responses(**more):
        _, *rest = call(GENERATE, **request, **more)
        # It tells what has been counted, which is another thing for a request that shows none.
        [response.ClearField("receipt") for response in rest]
        return rest

    whole = responses()
    for cut in range(1, len(whole)):
        received = [token.id for response in whole[:cut] for token in response.tokens]
        assert responses(resume_token_ids=received, cache_salt=str(cut)) == whole[cut:]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"prompt_token_ids": {"ids": [49152]}},
        {"prompt": "a", "resume_token_ids": [49152]},
        {"prompt": "a", "stop_token_ids": [49152]},
        {"prompt": "a", "sampling": {"logit_bias": {49152: 1}}},
        {"prompt": "a", "sampling": {"temperature": float("nan")}},
    ],
    ids=str,
)
def test_a_bad_request_is_an_invalid_argument(call, fields):
    with pytest.raises(grpc.RpcError) as error:
        next(call(GENERATE, **fields))
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_history_of_too_many_calls_and_a_second_message_are_refused_before_they_take_memory(smol, call):
    history = [{"role": "assistant", "tool_calls": [{"name": "f"}] * 50_000}]
    with pytest.raises(grpc.RpcError, match="262144 JSON values"):
        next(call(GENERATE, chat={"messages": history}))
    with grpc.insecure_channel(f"127.0.0.1:{smol.grpc_port}") as channel:
        replies = channel.stream_stream("/bulkhead.v1.InferenceService/Generate")(iter([b"\n\x01a"] * 2))
        with pytest.raises(grpc.RpcError, match="the call has more than one"):
            next(replies)


def test_a_deadline_that_cannot_be_met_is_refused_with_a_time_to_retry(call):
    with pytest.raises(grpc.RpcError) as error:
        next(call(GENERATE, timeout=1, prompt_token_ids={"ids": [7] * 8000}, max_tokens=1))
    assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert int(dict(error.value.trailing_metadata())["retry-after"]) >= 1


def test_cancelling_a_call_frees_its_pages(smol, call):
    steps = smol.groups()[1]["steps"]
    responses = call(GENERATE, prompt="a", ignore_eos=True)
    next(responses), next(responses)
    responses.cancel()
    assert smol.settle()[1]["steps"] - steps < 8000


def test_the_standard_health_service_says_serving(call):
    assert [response.status for response in call("grpc.health.v1.Health.Check")] == [1]
