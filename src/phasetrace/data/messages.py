from phasetrace.data.chat_messages import Messages as Messages  # noqa  # TEMP
from phasetrace.data.chat_messages import Prompt as Prompt  # TEMP
from phasetrace.data.chat_messages import parsed_cell as parsed_cell  # TEMP
from phasetrace.data.chat_messages import messages_in as messages_in  # TEMP
from phasetrace.data.chat_messages import plain_text as spoken  # noqa  # TEMP
from phasetrace.data.chat_messages import text_or_messages as text_or_messages  # TEMP
from phasetrace.data.chat_messages import is_learned as is_learned  # TEMP
from phasetrace.data.chat_messages import cell_text as words_in  # noqa  # TEMP
