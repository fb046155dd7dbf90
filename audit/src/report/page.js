"use strict";
const findings = [...document.querySelectorAll(".finding")];
const menus = [...document.querySelectorAll("#filters select")];
const search = document.getElementById("search");

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const finding of findings) {
    const text = finding.firstElementChild.textContent.toLowerCase();
    finding.hidden =
      !words.every((word) => text.includes(word)) ||
      menus.some((menu) => menu.value && menu.value !== finding.dataset[menu.id]);
  }
  const shown = findings.filter((finding) => !finding.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${findings.length} shown`;
}

for (const bar of document.querySelectorAll(".bar")) {
  bar.addEventListener("click", () => {
    const menu = document.getElementById(bar.dataset.field);
    menu.value = menu.value === bar.value ? "" : bar.value;
    filter();
  });
}
if (search) {
  for (const event of ["input", "change"]) {
    document.getElementById("filters").addEventListener(event, filter);
  }
  filter();
}
