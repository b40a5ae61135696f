from .kit import Kit as Kit
from .kit import Scenario as Scenario
from .scripted import Raw as Raw
from .scripted import ScriptedModel as ScriptedModel
from .scripted import call as call
