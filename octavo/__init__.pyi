from octavo.errors import RequestError as RequestError
from octavo.errors import StartupError as StartupError
from octavo.library.llm import LLM as LLM
from octavo.library.outputs import CompletionOutput as CompletionOutput
from octavo.library.outputs import Logprob as Logprob
from octavo.library.outputs import RequestOutput as RequestOutput
from octavo.library.params import LoRARequest as LoRARequest
from octavo.library.params import SamplingParams as SamplingParams
from octavo.library.params import StructuredOutputsParams as StructuredOutputsParams
from octavo.library.predictor import LLMPredictor as LLMPredictor

__version__: str
