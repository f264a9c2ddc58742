"""Requests whose answer is mostly a copy of the prompt."""

_TYPOS = "Fix the typos in this paragraph. Reply with the corrected paragraph only.\n\n"

EDITING_PROMPTS = [
    _TYPOS + "The ferry leaves the harbour at seven every morning, unles the wind is too strong. Most of "
    "its passengers work on the island, and they know each other by name. In winter the crossing "
    "takes allmost an hour, becuase the captain must steer around the ice. A small kiosk sells "
    "coffee and sandwiches, but it often runs out before the boat has passed the lighthose.",
    _TYPOS + "To make the bread, mix the flour with warm water and leave it to rest for half an hour. Add "
    "the salt and the starter, then fold the dough sevral times. It should rise in a cool place "
    "over night. In the morning, shape it gentley and bake it in a covered pot for fourty "
    "minutes. Let the loaf cool before you cut it, or the crumb will be sticky.",
    _TYPOS + "Our library will be closed for repairs from the first of March. During that time, books can "
    "be returnd through the slot beside the main door. No fines will be charged untill we open "
    "again. Members who have reserved a title will recieve a message when it is ready, and may "
    "collect it from the town hall between nine and five on weekdays.",
    _TYPOS + "Bees find their way home by the position of the sun. When a forager discovers a good feild "
    "of flowers, she returns to the hive and dances on the comb. The angle of the dance gives the"
    " direction, and its lenght gives the distance. Other bees follow her closely, and then fly "
    "out to serch for the same place on their own.",
    """Rename the variable `t` to `total` in this function. Reply with the code only.

```python
def average_price(orders):
    t = 0
    count = 0
    for order in orders:
        if order.status != "cancelled":
            t += order.price * order.quantity
            count += order.quantity
    if count == 0:
        return None
    return round(t / count, 2)
```""",
    """Rename the variable `res` to `groups` in this function. Reply with the code only.

```python
def group_by_length(words, shortest=1):
    res = {}
    for word in words:
        word = word.strip().lower()
        if len(word) < shortest:
            continue
        if len(word) not in res:
            res[len(word)] = []
        res[len(word)].append(word)
    return dict(sorted(res.items()))
```""",
    """Rename the variable `el` to `button` in this function. Reply with the code only.

```javascript
function addCloseButton(dialog, label) {
  const el = document.createElement("button");
  el.textContent = label || "Close";
  el.className = "dialog-close";
  el.addEventListener("click", () => {
    dialog.classList.remove("open");
    dialog.setAttribute("aria-hidden", "true");
  });
  dialog.appendChild(el);
  return el;
}
```""",
    """Change the port to 9090 in this configuration. Reply with the whole JSON only.

```json
{
  "name": "inventory-service",
  "host": "localhost",
  "port": 8080,
  "database": {"engine": "postgres", "name": "inventory", "pool_size": 10},
  "logging": {"level": "info", "file": "inventory.log", "rotate": true},
  "features": ["search", "export", "alerts"]
}
```""",
]
