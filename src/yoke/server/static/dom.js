export const byId = (id) => document.getElementById(id);

/** A copy of a <template>'s element, with text put into the parts that the selectors name. */
export function stamp(id, texts = {}) {
  const element = byId(id).content.firstElementChild.cloneNode(true);
  for (const [selector, text] of Object.entries(texts)) element.querySelector(selector).textContent = text;
  return element;
}

export function showHealth(element, health) {
  if (element.textContent !== health) element.textContent = element.dataset.health = health;
}

/** Three significant digits, or the whole number. */
export const figure = (number) =>
  number.toLocaleString("en", number < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });

export const plural = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;
