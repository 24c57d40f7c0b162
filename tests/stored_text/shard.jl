{"text": "mill reed heron otter heron weir."}
{"text": "eel otter eel otter weir otter."}
{"text": "reed eel reed eel weir mill."}
{"text": "otter reed reed mill eel heron."}
{"text": "mill eel reed mill weir mill."}
