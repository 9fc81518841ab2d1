// Draws the page's content again each half minute, and when its tab comes back into view.
// The search box is left alone, so what is being typed stays.

async function refresh() {
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(20_000) })
    const page = new DOMParser().parseFromString(await response.text(), 'text/html')
    const fresh = page.querySelector('main')
    if (!fresh) throw new Error('the answer is not our page')
    // A command that is being copied must not vanish either.
    const content = document.querySelector('main')
    const selection = getSelection()
    if (selection.isCollapsed || !content.contains(selection.anchorNode)) content.replaceWith(fresh)
    document.getElementById('stale').hidden = true
  } catch {
    document.getElementById('stale').hidden = false
  }
}

function refreshIfSeen() {
  if (!document.hidden) void refresh()
}

setInterval(refreshIfSeen, 30_000)
document.addEventListener('visibilitychange', refreshIfSeen)
