"""How each family of models marks its reasoning and its tool calls. A model's chat template shows its family."""

from tilewave.chat.families.deepseek import DeepSeek, DeepSeekDsml, DeepSeekR1
from tilewave.chat.families.family import Family
from tilewave.chat.families.gemma4 import Gemma4
from tilewave.chat.families.glm import Glm
from tilewave.chat.families.gpt_oss import GptOss
from tilewave.chat.families.granite import Granite
from tilewave.chat.families.lfm2 import Lfm2
from tilewave.chat.families.llama3 import Llama3
from tilewave.chat.families.minimax import MiniMax
from tilewave.chat.families.mistral import Mistral
from tilewave.chat.families.muse import Muse
from tilewave.chat.families.nemotron import Nemotron
from tilewave.chat.families.qwen import Qwen
from tilewave.chat.families.qwen35 import Qwen35


class Generic(Qwen):
    """For any other template. The tools are described in the system prompt, which asks for Qwen's form."""

    name = "generic"


GENERIC = Generic()
# The first that fits is taken.
FAMILIES = (
    *(GptOss(), Gemma4(), Glm(), Qwen35(), Qwen(), Mistral(), Llama3()),
    *(DeepSeekDsml(), DeepSeekR1(), DeepSeek(), Granite(), MiniMax(), Muse(), Nemotron(), Lfm2()),
)


def family_of(chat_template: str) -> Family:
    return next((family for family in FAMILIES if family.fits(chat_template)), GENERIC)
