"""`trajkit.view`: one HTML file that shows what an agent did.

`sources` opens what is to be shown, and `table` reduces it to a row for each episode, of which
`choice` picks a few. `episode` and `frames` make those fit, and `page` fills in the template.
"""

from collections.abc import Iterable

from trajkit._state import publish
from trajkit._util.files import Path
from trajkit._view.choice import check_numbers
from trajkit._view.episode import Decode
from trajkit._view.page import Page, check_destination, write_page
from trajkit._view.sources import Viewable, open_sources

__all__ = ["view"]


def view(
    source: Viewable,
    path: Path,
    *,
    episodes: Iterable[int] | None = None,
    discount: float = 0.99,
    decode: Decode | None = None,
) -> Page:
    """Write a page with a sortable table of all episodes, and a few of them in full.

    It is one file of under 20 MB that needs no server and no network, and it says what was thinned
    or left out. Fragments are joined, and episodes are numbered as in `batch.join_fragments()`,
    for each agent. A dataset is read in pieces, and each episode that is shown is read whole.

    Args:
        source: A TrajectoryBatch, a mapping of agents' batches, a list of either, a Dataset,
            Episodes or a MinariDataset. Or the path of a trajkit, LeRobot, robomimic or Minari
            dataset, or of flat arrays that show their layout; or the id of a local Minari one.
        path: The file to write. One that is there is replaced only if it is such a page.
        episodes: The numbers of those to show in full, at most 200. By default the three worst,
            three median and three best by return, of each agent if there are up to four.
        discount: For the real return, against which `agent_infos["value"]` is drawn.
        decode: From token ids to text, such as `tokenizer.decode`. With it, a transcript shows the
            tokens that the model saw and sampled, in place of the observations and actions.

    Returns:
        The page, which displays itself in a notebook. Its `path` is the file's.
    """
    check_destination(path)
    numbers = check_numbers(episodes)
    return write_page(open_sources(source, numbers), path, numbers, discount, decode)


publish(__name__)
