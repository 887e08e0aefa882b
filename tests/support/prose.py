"""Prose for accuracy measurements. It was written for this project, so no model has learnt it."""

PROSE = """\
The ferry left the harbour a little after six, when the light was still grey and the gulls had \
not yet found the fishing boats. Most of the passengers went straight to the cabin to drink tea \
and read the news, but an old woman in a green coat stayed at the rail and watched the town grow \
smaller. She had lived there for forty years, first above the bakery and later in a narrow house \
behind the church, and she had never once crossed to the island, although she could see it from \
her kitchen window on any clear day.

Her brother had gone there as a young man to look after the lighthouse. In those days the lamp \
had to be cleaned every morning and the clockwork wound every four hours, so that a keeper never \
slept through a whole night. He wrote to her on the first Sunday of each month. His letters were \
mostly about the weather, the price of coal and the birds that struck the glass during the \
autumn migration. When the light was made automatic, everybody expected him to come home, but he \
bought a field instead and began to keep sheep.

The crossing takes about two hours. For the first half of it the water is sheltered by a long \
bank of sand, which appears at low tide and is a favourite resting place for seals. Beyond the \
bank the current runs strongly to the north, and the captain has to steer well to the south of \
the point he means to reach. Visitors often think that he has lost his way. The islanders, who \
know better, use the time to settle their accounts, exchange gossip and argue about football.

Scientists have studied this stretch of coast for more than a century, because it changes so \
quickly. A single winter storm can move a million tonnes of sand, close one channel and open \
another. Old maps show a village where there is now nothing but open sea, and fishermen \
sometimes bring up bricks and roof tiles in their nets. The government has built walls, planted \
grass on the dunes and paid for several expensive reports, all of which conclude that the sea \
will win in the end.

When the ferry came round the last buoy, she saw a man standing alone at the end of the pier \
with a dog beside him. He was much smaller than she remembered. Neither of them waved. She \
picked up her bag, thanked the boy who held the gate open, and walked carefully down the wet \
ramp, thinking about what she ought to say first. In the event he spoke before she could, and \
what he said was that it looked like rain and they had better hurry.
"""
